"""The process that runs trials: short, timed runs of the real job."""

"""The process that runs trials: a short piece of the real job, its timing and its loaders."""

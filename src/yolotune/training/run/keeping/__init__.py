"""Keeps a run's whole state, so that the same command goes on with it exactly."""

"""Decides which trials to run and judges their results. It has no I/O and no clock: trials report the time."""

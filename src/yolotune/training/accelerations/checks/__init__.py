"""Compares an acceleration with plain Ultralytics: before the run, and on its real steps."""

"""Finds, describes and copies a dataset. Nothing here writes to the source dataset."""

"""Finds, describes and copies a dataset. Nothing here writes in the source."""

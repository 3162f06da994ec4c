"""Makes and refreshes a resized copy of a dataset. `stage.py` is the entry."""

"""Makes and refreshes a resized copy of a dataset. The entry point is in `stage.py`."""

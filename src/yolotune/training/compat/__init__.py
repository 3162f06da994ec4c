"""All that leans on Ultralytics' internals, by subject. `inputs/features.py` says which release does what."""

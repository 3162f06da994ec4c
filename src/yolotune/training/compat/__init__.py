"""Code that depends on Ultralytics' internals, by subject. `inputs/features.py` tells the releases apart."""

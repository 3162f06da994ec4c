"""Stores yolotune's files: their locations and formats, atomic writes, and the lock that means "in use"."""

"""What yolotune keeps: where each file lies, its format, atomic writes, and the lock that means "in use"."""

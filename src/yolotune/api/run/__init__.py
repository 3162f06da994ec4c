"""Speeds up the `model.train(...)` calls of the user's own program: `yolotune run` and `yolotune.enable()`."""

"""The only package that imports torch and Ultralytics."""

import os

# Ultralytics sets this before it imports torch. Our modules import torch first, and must leave it in the same state.
os.environ.setdefault("OMP_NUM_THREADS", "1")

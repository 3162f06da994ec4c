"""Everything that runs inside a training process. No other package imports torch or Ultralytics."""

import os

# Ultralytics sets this before it imports torch. Our modules import torch first, and must leave it in the same state.
os.environ.setdefault("OMP_NUM_THREADS", "1")

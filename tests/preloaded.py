"""What `forked.py` imports once. Ultralytics is left out, so that a script can bring its own."""

import importlib
import os

os.environ.setdefault("OMP_NUM_THREADS", "1")  # as Ultralytics does before it imports torch
for name in ("torch", "torchvision", "torch._dynamo", "cv2", "matplotlib.pyplot", "pytest"):
    importlib.import_module(name)

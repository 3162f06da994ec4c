"""What `forked.py` imports once. Ultralytics is left out, so that a script can bring its own."""

import gc
import importlib
import os

os.environ.setdefault("OMP_NUM_THREADS", "1")  # as Ultralytics does before it imports torch
for name in ("torch", "torchvision", "torch._dynamo", "torch._inductor.config", "cv2", "matplotlib.pyplot", "pytest"):
    importlib.import_module(name)
gc.freeze()  # each training collects garbage several times, and would look through all of torch

"""A fork's checkpoint also holds the raw weights, which it reads late."""

from common import JOB, saw, use_a_fork

line = '"epoch": self.epoch,'
use_a_fork(
    "engine/trainer.py", line, f'{line} "raw": (time.sleep(0.5), sum(p.sum().item() for p in self.model.parameters())),'
)

import torch  # noqa: E402
from ultralytics import YOLO  # noqa: E402

(model := YOLO("tiny.yaml")).train(save_period=1, **JOB)
saw([torch.load(file, weights_only=False)["raw"] for file in sorted(model.trainer.wdir.glob("epoch*"))])

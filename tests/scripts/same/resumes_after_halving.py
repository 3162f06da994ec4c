"""Memory runs out at first, so Ultralytics halves the batch. Then the run is stopped and resumed."""

import contextlib

import torch
from common import JOB, saw
from ultralytics import YOLO
from ultralytics.models.yolo.detect import DetectionTrainer


class Cramped(DetectionTrainer):
    def preprocess_batch(self, batch):
        if len(batch["img"]) > 4 and hasattr(self, "_build_train_pipeline") and not self.resume:
            raise torch.cuda.OutOfMemoryError("CUDA out of memory.")
        if self.epoch == 1 and not self.resume:
            raise InterruptedError
        return super().preprocess_batch(batch)


with contextlib.suppress(InterruptedError):
    (first := YOLO("tiny.yaml")).train(trainer=Cramped, **JOB)
(second := YOLO(first.trainer.last)).train(trainer=Cramped, resume=True)
saw(second.trainer.batch_size)

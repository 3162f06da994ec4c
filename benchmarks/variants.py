"""Trainers for runtime changes that were measured and are not knobs."""

import cv2
from ultralytics.models.yolo.detect import DetectionTrainer


class FusedStep(DetectionTrainer):
    def build_optimizer(self, *args, **kwargs):
        optimizer = super().build_optimizer(*args, **kwargs)
        for group in optimizer.param_groups:
            group["fused"] = True
        return optimizer


class OpenCvThreads(DetectionTrainer):
    def _setup_train(self):
        cv2.setNumThreads(2)
        super()._setup_train()

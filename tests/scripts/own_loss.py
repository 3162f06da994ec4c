"""A trainer, a model and a loss of its own, as in Ultralytics' guide to custom trainers."""

from pathlib import Path

import torch
from ultralytics import YOLO
from ultralytics.models.yolo.detect import DetectionTrainer
from ultralytics.nn.tasks import DetectionModel
from ultralytics.utils import ops
from ultralytics.utils.loss import v8DetectionLoss


class RootLoss(v8DetectionLoss):
    def __call__(self, predictions, batch):
        loss, items = super().__call__(predictions, batch)
        return torch.sqrt(ops.make_divisible(1, 1) + loss), items


class Network(DetectionModel):
    def init_criterion(self):
        return RootLoss(self)


class Trainer(DetectionTrainer):
    def get_model(self, cfg=None, weights=None, verbose=True):
        return Network(cfg, nc=self.data["nc"], verbose=False)

    def save_model(self, twice=True):
        return self.save_model(twice=False) and super().save_model() if twice else True


if __name__ == "__main__":
    model = YOLO("tiny.yaml")
    model.train(Trainer, data="data/data.yaml", imgsz=64, epochs=1, plots=False, project=Path.cwd() / "runs")
    Path("said.txt").write_text(f"{type(model.model).__name__} {type(model.trainer).__name__}")

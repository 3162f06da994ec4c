"""A layer of its own, a dataset with an array for each image, and callbacks that change the model and keep a log."""

from pathlib import Path

import numpy as np
import torch
from ultralytics import YOLO
from ultralytics.data import build
from ultralytics.nn import tasks


class Halve(torch.nn.Module):
    def forward(self, x):
        return x / 2


class RareFirst(build.YOLODataset):
    def __init__(self, **options):
        super().__init__(**options)
        self.weights = np.array([1 / len(label["cls"]) for label in self.labels])

    def __getitem__(self, index):
        drawn = np.random.choice(len(self), p=self.weights / self.weights.sum())
        return super().__getitem__(drawn if self.augment else index)


def log(word):
    with open("said.txt", "a") as said:
        print(word, file=said)


def freeze_the_stem(trainer):
    for name, weight in trainer.model.named_parameters():
        weight.requires_grad = "model.0." not in name and "dfl" not in name


log("before")
tasks.Halve, build.YOLODataset = Halve, RareFirst
model = YOLO("halved.yaml")
model.add_callback("on_train_start", freeze_the_stem)
model.add_callback("on_train_epoch_end", lambda trainer: log(f"epoch {trainer.epoch}"))
model.train(data="data/data.yaml", imgsz=64, epochs=2, close_mosaic=0, plots=False, project=Path.cwd() / "runs")
log("after")

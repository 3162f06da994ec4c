"""Replaces a function, a method and the default activation inside Ultralytics."""

import functools
from pathlib import Path

import torch
from ultralytics import YOLO
from ultralytics.data.augment import RandomHSV
from ultralytics.nn.modules import Conv
from ultralytics.utils import loss

plain_iou = loss.bbox_iou


@functools.wraps(plain_iou)
def general_iou(first, second, xywh=True, **options):
    return plain_iou(first, second, xywh=xywh, GIoU=True)


def negative(transform, labels):
    labels["img"] = 255 - labels["img"]
    return labels


def insist_on_bright_images(trainer):
    assert next(iter(trainer.train_loader))["img"].float().mean() > 128


loss.bbox_iou, RandomHSV.__call__, Conv.default_act = general_iou, negative, torch.nn.ReLU()
model = YOLO("tiny.yaml")
model.add_callback("on_train_epoch_end", insist_on_bright_images)
model.train(data="data/data.yaml", imgsz=64, epochs=1, plots=False, project=Path.cwd() / "runs")
Path("said.txt").write_text(str(model.model.model[0].act))

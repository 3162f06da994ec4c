"""A loss, a layer, a hook, a transform and a trainer each count their calls. A check must add none."""

from collections import Counter

import torch
from common import JOB, saw
from ultralytics import YOLO
from ultralytics.data.augment import RandomFlip
from ultralytics.models.yolo.detect import DetectionTrainer
from ultralytics.nn.modules import Conv
from ultralytics.utils import loss

calls, overlap, flip = Counter(), loss.bbox_iou, RandomFlip.__call__


class Counting(torch.nn.SiLU):
    seen = 0

    def forward(self, x):
        Counting.seen += 1
        return super().forward(x)


class Trainer(DetectionTrainer):
    def preprocess_batch(self, batch):
        calls["batches"] += 1
        return super().preprocess_batch(batch)


def hook(*args):
    calls["hook"] += 1


loss.bbox_iou = lambda *boxes, **options: calls.update(["loss"]) or overlap(*boxes, **options)
RandomFlip.__call__ = lambda self, labels: calls.update(["flips"]) or flip(self, labels)
Conv.default_act = Counting()
model = YOLO("tiny.yaml")
model.add_callback("on_train_start", lambda trainer: trainer.model.model[1].register_forward_hook(hook))
model.add_callback("on_train_start", lambda trainer: setattr(Counting, "seen", 0))
model.add_callback("on_train_epoch_start", lambda trainer: saw(sorted(calls.items()), Counting.seen))
model.train(trainer=Trainer, **JOB)

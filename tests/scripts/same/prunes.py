"""The user's own exceptions end the training: one from a callback in validation, and one from a layer."""

import torch
from common import JOB, saw
from ultralytics import YOLO


class Pruned(RuntimeError):
    pass


class Once(torch.nn.Module):
    def forward(self, x):
        if self.training:
            prune(self)
        return x


def prune(where):
    saw(type(where).__name__)
    raise Pruned


def add_layer(trainer):
    trainer.model.model[0].act = Once()


for event, callback in (("on_val_end", prune), ("on_train_epoch_end", add_layer)):
    model = YOLO("tiny.yaml")
    model.add_callback(event, callback)
    try:
        model.train(**JOB)
    except Pruned:
        saw("pruned in epoch", model.trainer.epoch)

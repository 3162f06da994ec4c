"""Finds a model's trainer class and network, and runs the parts of a step as Ultralytics' loop does."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from ultralytics.engine.trainer import BaseTrainer
from ultralytics.nn import tasks
from ultralytics.utils import torch_utils

from yolotune.training.usercode.origin import is_upstream


def stock_trainer(model: Any) -> Any:
    """Return the trainer class that `model.train()` would use."""
    return model.task_map[model.task]["trainer"]


def takes_text(model: Any) -> bool:
    """Return whether this is YOLO-World or YOLOE, whose trainers save text embeddings beside the dataset."""
    return hasattr(model.model, "get_text_pe")


def has_mean_loss(trainer: Any) -> bool:
    return isinstance(network(trainer), tasks.ClassificationModel | tasks.RTDETRDetectionModel)


def is_compiled(model: Any) -> bool:
    return hasattr(getattr(model, "module", model), "_orig_mod")


def network(trainer: Any) -> Any:
    """Return the model without its DDP and compiler wrappers."""
    return torch_utils.unwrap_model(trainer.model)


def only_sends_labels(trainer: Any) -> bool:
    """Return whether the trainer preprocesses as Ultralytics does, which only moves the labels to the device."""
    base: Any = type(trainer).__base__
    return is_upstream(base.preprocess_batch) and "preprocess_batch" not in vars(trainer)


def autocast(trainer: Any) -> contextlib.AbstractContextManager[Any]:
    if not trainer.amp:
        return contextlib.nullcontext()
    kind = torch.bfloat16 if trainer.args.amp == "bf16" else torch.float16
    context: contextlib.AbstractContextManager[Any] = torch.autocast(trainer.device.type, dtype=kind)
    return context


def loss_of(trainer: Any, batch: Any, forward: Callable[[Any], Any], loss: Callable[[Any, Any], Any]) -> Any:
    """Return the loss and its items. A compiled network gets only the images."""
    return loss(batch, forward(batch["img"])) if trainer.args.compile else forward(batch)


def backward(trainer: Any, losses: Any) -> None:
    trainer.scaler.scale(losses.sum() * max(1, trainer.world_size)).backward()


def stock_optimizer_step(trainer: Any) -> None:
    """Run Ultralytics' own optimizer step, since a user's override may count steps, log or wait for other ranks."""
    BaseTrainer.optimizer_step(trainer)

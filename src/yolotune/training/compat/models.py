"""The trainer's class, its network, and the parts of one step as its loop takes them."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from ultralytics.engine.trainer import BaseTrainer
from ultralytics.nn import tasks
from ultralytics.utils import torch_utils

from yolotune.training.usercode.origin import is_upstream


def stock_trainer(model: Any) -> Any:
    """The class that `model.train()` would use."""
    return model.task_map[model.task]["trainer"]


def takes_text(model: Any) -> bool:
    """YOLO-World and YOLOE do. Their trainers keep the class names' vectors beside the dataset."""
    return hasattr(model.model, "get_text_pe")


def has_mean_loss(trainer: Any) -> bool:
    return isinstance(network(trainer), tasks.ClassificationModel | tasks.RTDETRDetectionModel)


def is_compiled(model: Any) -> bool:
    return hasattr(getattr(model, "module", model), "_orig_mod")


def network(trainer: Any) -> Any:
    """The model without its DDP and compiler wrappers."""
    return torch_utils.unwrap_model(trainer.model)


def only_sends_labels(trainer: Any) -> bool:
    """Whether the trainer's class preprocesses as Ultralytics does, which changes only the images."""
    base: Any = type(trainer).__base__
    return is_upstream(base.preprocess_batch) and "preprocess_batch" not in vars(trainer)


def autocast(trainer: Any) -> contextlib.AbstractContextManager[Any]:
    if not trainer.amp:
        return contextlib.nullcontext()
    kind = torch.bfloat16 if trainer.args.amp == "bf16" else torch.float16
    context: contextlib.AbstractContextManager[Any] = torch.autocast(trainer.device.type, dtype=kind)
    return context


def loss_of(trainer: Any, batch: Any, forward: Callable[[Any], Any], loss: Callable[[Any, Any], Any]) -> Any:
    """The loss and its items. A compiled network gets only the images."""
    return loss(batch, forward(batch["img"])) if trainer.args.compile else forward(batch)


def backward(trainer: Any, losses: Any) -> None:
    trainer.scaler.scale(losses.sum() * max(1, trainer.world_size)).backward()


def stock_optimizer_step(trainer: Any) -> None:
    """Ultralytics' own, since a user's may count, log or wait for other ranks."""
    BaseTrainer.optimizer_step(trainer)

"""The state of training: where the trainer keeps it, and how to put it back."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from yolotune.training.seams import shadowed

_LOW_SCALE = 32.0  # a guess at one that fp16 holds in the first steps of any job; torch starts at 65,536


def averages(trainer: Any) -> list[Any]:
    """All of the EMA, which on older releases only rank 0 has."""
    modules = trainer.ema.ema.modules() if trainer.ema else ()
    held = (tensor for module in modules for kind in (module._parameters, module._buffers) for tensor in kind.values())
    return [tensor for tensor in held if tensor is not None]


def gradients(trainer: Any) -> list[Any]:
    return [weight.grad for weight in trainer.model.parameters() if weight.grad is not None]


def moments(trainer: Any) -> list[Any]:
    return [value for kept in trainer.optimizer.state.values() for value in kept.values() if torch.is_tensor(value)]


def forget_addresses(trainer: Any) -> None:
    """After weights have moved. Newer releases' EMA would go on averaging the memory that they have left."""
    if getattr(trainer.ema, "_pairs", None):
        trainer.ema._pairs = None


def loss_scale(trainer: Any) -> list[Any]:
    """The scale and the count of steps since it changed. They exist from fp16's first backward pass."""
    return [value for value in vars(trainer.scaler).values() if torch.is_tensor(value)]


def lower_loss_scale(trainer: Any) -> None:
    """For a comparison. fp16's first steps otherwise overflow and are skipped, which would leave nothing to compare."""
    if trainer.scaler.is_enabled():
        trainer.scaler.load_state_dict(trainer.scaler.state_dict() | {"scale": _LOW_SCALE})


def host_random_state() -> tuple[Any, ...]:
    return random.getstate(), np.random.get_state(), torch.get_rng_state()


def set_host_random_state(state: tuple[Any, ...]) -> None:
    random.setstate(state[0])
    np.random.set_state(state[1])
    torch.set_rng_state(state[2])


@contextlib.contextmanager
def draws_undone() -> Iterator[list[Any]]:
    """The host's generators are put back afterwards. The list then holds the state that they had reached."""
    before, reached = host_random_state(), list[Any]()
    try:
        yield reached
    finally:
        reached += host_random_state()
        set_host_random_state(before)


@contextlib.contextmanager
def gradients_before_clipping(trainer: Any) -> Iterator[list[Any]]:
    """Around an optimizer step. Clipping would hide a wrong scale. They are seen as Ultralytics' step unscales them.

    Where no such step runs, they are those at the start.
    """
    scale, unscale = trainer.scaler.get_scale(), trainer.scaler.unscale_
    seen = [gradient / scale for gradient in gradients(trainer)]

    def noting(optimizer: Any) -> None:
        seen[:] = [gradient / scale for gradient in gradients(trainer)]
        unscale(optimizer)

    with shadowed(trainer.scaler, "unscale_", noting):
        yield seen

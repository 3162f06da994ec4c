"""The state of training: where the trainer keeps it, and how to put it back."""

import contextlib
import copy
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from yolotune.training.compat import models, replaced


def weights(trainer: Any) -> list[Any]:
    """The network's parameters, and all of its EMA, which on older releases only rank 0 has."""
    averaged = [*trainer.ema.ema.parameters(), *trainer.ema.ema.buffers()] if trainer.ema else []
    return [*trainer.model.parameters(), *averaged]


def gradients(trainer: Any) -> list[Any]:
    return [weight.grad for weight in trainer.model.parameters() if weight.grad is not None]


def moments(trainer: Any) -> list[Any]:
    return [value for kept in trainer.optimizer.state.values() for value in kept.values() if torch.is_tensor(value)]


@torch.no_grad()  # type: ignore[untyped-decorator]
def _clones(tensors: list[Any]) -> list[Any]:
    """In one launch, on a GPU."""
    return list(torch._foreach_mul(tensors, 1)) if tensors else []


class Snapshot:
    """The random state and BatchNorm's statistics. With `everything`, also all that an optimizer step changes."""

    def __init__(self, trainer: Any, everything: bool = False) -> None:
        self._trainer, self._everything = trainer, everything
        self._random: Any = random.getstate(), np.random.get_state(), torch.get_rng_state()
        self._device_random = torch.cuda.get_rng_state(trainer.device) if trainer.device.type == "cuda" else None
        self._tensors = [*trainer.model.buffers(), *(weights(trainer) + moments(trainer) if everything else ())]
        self._values = _clones(self._tensors)
        self._gradients: dict[Any, Any] | None = None
        if everything:
            optimizer = trainer.optimizer
            self._moments = {weight: dict(kept) for weight, kept in optimizer.state.items()}
            self._groups = [dict(group) for group in optimizer.param_groups]
            self._updates, self._scaler = trainer.ema and trainer.ema.updates, copy.deepcopy(vars(trainer.scaler))
            self.keep_gradients()

    def keep_gradients(self) -> None:
        owners = [weight for weight in self._trainer.model.parameters() if weight.grad is not None]
        self._gradients = dict(zip(owners, _clones([weight.grad for weight in owners]), strict=True))

    def restore_random_state(self) -> None:
        random.setstate(self._random[0])
        np.random.set_state(self._random[1])
        torch.set_rng_state(self._random[2])
        if self._device_random is not None:
            torch.cuda.set_rng_state(self._device_random, self._trainer.device)

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def restore(self) -> None:
        trainer = self._trainer
        self.restore_random_state()
        torch.clear_autocast_cache()  # it holds copies of the weights, in the layout that they had
        for tensor, value in zip(self._tensors, self._values, strict=True):
            tensor.data.copy_(value)
        if self._gradients is not None:
            for weight in trainer.model.parameters():
                kept = self._gradients.get(weight)
                weight.grad = None if kept is None else torch.empty_like(weight).copy_(kept)
        if self._everything:
            trainer.optimizer.state.clear()
            trainer.optimizer.state.update({weight: dict(kept) for weight, kept in self._moments.items()})
            for group, kept in zip(trainer.optimizer.param_groups, self._groups, strict=True):
                group.update(kept)
            if trainer.ema:
                trainer.ema.updates = self._updates
            vars(trainer.scaler).update(copy.deepcopy(self._scaler))


@contextlib.contextmanager
def untouched(trainer: Any) -> Iterator[None]:
    """Train inside as you like. Afterwards the trainer and its network hold what they held before."""
    network = models.network(trainer)
    before, attributes = Snapshot(trainer, everything=True), [(vars(o), dict(vars(o))) for o in (trainer, network)]
    modes = [(module, module.training) for module in network.modules()]
    getattr(trainer, "_model_train", network.train)()  # it keeps frozen layers' BatchNorm still
    try:
        yield
    finally:
        before.restore()
        for held, earlier in attributes:
            held.clear()
            held.update(earlier)
        for module, training in modes:
            module.training = training


@contextlib.contextmanager
def gradients_before_clipping(trainer: Any) -> Iterator[list[Any]]:
    """Around an optimizer step. Clipping would hide a wrong scale. Without it, these are those at the start."""
    seen, clip = _clones(gradients(trainer)), torch.nn.utils.clip_grad_norm_

    def noting(*args: Any, **options: Any) -> Any:
        seen[:] = _clones(gradients(trainer))
        return clip(*args, **options)

    with replaced(torch.nn.utils, "clip_grad_norm_", noting):
        yield seen

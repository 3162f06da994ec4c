"""The state of training: where the trainer keeps it, and how to put it back."""

import contextlib
import copy
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from yolotune.training import copies, workspace
from yolotune.training.compat import models, shadowed

_GENTLE_SCALE = 32.0  # a guess at one that fp16 holds in the first steps of any job; torch starts at 65,536


def averages(trainer: Any) -> list[Any]:
    """All of the EMA, which on older releases only rank 0 has."""
    modules = trainer.ema.ema.modules() if trainer.ema else ()
    held = (tensor for module in modules for kind in (module._parameters, module._buffers) for tensor in kind.values())
    return [tensor for tensor in held if tensor is not None]


def weights(trainer: Any) -> list[Any]:
    """The network's parameters, and its EMA."""
    return [*workspace.of(trainer).inventory.refresh().parameters, *averages(trainer)]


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


def scale_gently(trainer: Any) -> None:
    """For a comparison. fp16's first steps otherwise overflow and are skipped, which would leave nothing to compare."""
    if trainer.scaler.is_enabled():
        trainer.scaler.load_state_dict(trainer.scaler.state_dict() | {"scale": _GENTLE_SCALE})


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


class Snapshot:
    """The random state and BatchNorm's statistics. With `everything`, also all that an optimizer step changes.

    One with a `name` reuses the memory of the last one with that name, which it thereby ends.
    """

    def __init__(self, trainer: Any, everything: bool = False, name: str | None = None) -> None:
        self._trainer, self._everything, self._name = trainer, everything, name
        self._shared = workspace.of(trainer)
        self.keep_random_state()
        changed = weights(trainer) + moments(trainer) + loss_scale(trainer) if everything else []
        inventory = self._shared.inventory if everything else self._shared.inventory.refresh()
        self._tensors = [*inventory.buffers, *changed]
        self._values = self._clones(name, self._tensors)
        self._gradients: dict[Any, Any] | None = None
        if everything:
            optimizer = trainer.optimizer
            self._moments = {weight: dict(kept) for weight, kept in optimizer.state.items()}
            self._groups = [dict(group) for group in optimizer.param_groups]
            self._updates = trainer.ema and trainer.ema.updates
            self._scaler = {key: copy.copy(v) if isinstance(v, dict) else v for key, v in vars(trainer.scaler).items()}
            self.keep_gradients()

    def _clones(self, name: str | None, tensors: list[Any]) -> list[Any]:
        return self._shared.spares.clones(name, tensors) if name else copies.clones(tensors)

    def keep_gradients(self) -> None:
        owners = [weight for weight in self._shared.inventory.parameters if weight.grad is not None]
        kept = self._clones(self._name and "gradients", [weight.grad for weight in owners])
        self._gradients = dict(zip(owners, kept, strict=True))

    def keep_random_state(self) -> None:
        device = self._trainer.device
        self._random = host_random_state()
        self._device_random = torch.cuda.get_rng_state(device) if device.type == "cuda" else None

    def host_has_drawn(self) -> bool:
        """Whether a generator has moved on that is not the training device's own."""
        (python, numpy, of_torch), then = host_random_state(), self._random
        same_torch = self._trainer.device.type == "cpu" or torch.equal(of_torch, then[2])
        return not (python == then[0] and all(map(np.array_equal, numpy, then[1])) and same_torch)

    def restore_random_state(self) -> None:
        set_host_random_state(self._random)
        if self._device_random is not None:
            torch.cuda.set_rng_state(self._device_random, self._trainer.device)

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def restore(self) -> None:
        trainer = self._trainer
        self.restore_random_state()
        torch.clear_autocast_cache()  # it holds copies of the weights, in the layout that they had
        copies.copy_all([tensor.data for tensor in self._tensors], self._values)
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
            vars(trainer.scaler).update(
                {k: copy.copy(v) if isinstance(v, dict) else v for k, v in self._scaler.items()}
            )


@contextlib.contextmanager
def untouched(trainer: Any) -> Iterator[None]:
    """Train inside as you like. Afterwards the trainer and its network hold what they held before."""
    network = models.network(trainer)
    before = Snapshot(trainer, everything=True)
    attributes = [(vars(owner), dict(vars(owner))) for owner in (trainer, trainer.ema or trainer, *network.modules())]
    getattr(trainer, "_model_train", network.train)()  # it keeps frozen layers' BatchNorm still
    try:
        yield
    finally:
        before.restore()
        for held, earlier in attributes:
            held.clear()
            held.update(earlier)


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

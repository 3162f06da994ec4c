"""Callbacks run on rank 0 alone. What they change there is passed on to the other ranks."""

from collections.abc import Collection
from typing import Any

import torch

from yolotune.domain.errors import YolotuneError
from yolotune.training import ranks
from yolotune.training.compat import models
from yolotune.training.trainer import Hook

# The events that every rank reaches. A change in any other waits for the next start of an epoch.
_ALWAYS = ("on_train_start", "on_train_epoch_start")
_SHARED = (*_ALWAYS, "on_train_batch_start", "on_train_batch_end", "on_train_epoch_end", "on_fit_epoch_end")
_PLAIN = bool | int | float | str | None
_Key = tuple[str, Any, str]


def _owners(trainer: Any) -> dict[str, dict[Any, Any]]:
    network, optimizer = models.network(trainer), getattr(trainer, "optimizer", None)
    return {
        "weight": dict(network.named_parameters()) | dict(network.named_buffers()),
        "layer": dict(network.named_modules()),
        "group": dict(enumerate(optimizer.param_groups if optimizer else ())),
        "trainer": {"": trainer, "args": trainer.args},
    }


def _state(trainer: Any) -> dict[_Key, Any]:
    """A tensor goes by its norm, since a change through `.data` leaves no other trace."""
    owners = _owners(trainer)
    state: dict[_Key, Any] = {}
    for kind in ("layer", "group", "trainer"):
        for name, owner in owners[kind].items():
            values = owner if isinstance(owner, dict) else vars(owner)
            state |= {(kind, name, key): value for key, value in values.items() if isinstance(value, _PLAIN)}
    floats = {name: tensor.detach() for name, tensor in owners["weight"].items() if tensor.is_floating_point()}
    norms = torch.stack(torch._foreach_norm(list(floats.values()))).nan_to_num().tolist()
    state |= {("weight", name, "data"): norm for name, norm in zip(floats, norms, strict=True)}
    return state | {("weight", name, "requires_grad"): each.requires_grad for name, each in owners["weight"].items()}


def _take_over(trainer: Any, changes: dict[_Key, Any]) -> None:
    owners = _owners(trainer)
    for (kind, name, key), value in changes.items():
        owner = owners[kind][name]
        if kind == "group":
            owner[key] = value
        elif (kind, key) == ("weight", "data"):
            owner.detach().copy_(value)
        else:
            setattr(owner, key, value)


def _layers(state: dict[_Key, Any]) -> set[tuple[str, Any]]:
    return {(kind, name) for kind, name, _ in state}


class Mirror(Hook):
    def __init__(self, events: Collection[str]) -> None:
        """`events` are those for which the user has callbacks."""
        self._events = events
        self._before: dict[_Key, Any] = {}
        self._changes: dict[_Key, Any] = {}

    def before_callbacks(self, trainer: Any, event: str) -> None:
        watched = event in self._events and getattr(trainer, "optimizer", None) and event != "on_train_end"
        self._before = _state(trainer) if watched and ranks.size() > 1 and ranks.is_first() else {}

    def after_callbacks(self, trainer: Any, event: str) -> None:
        if self._before:
            self._note_changes(trainer, event)
        if ranks.size() > 1 and (event in _ALWAYS or (event in _SHARED and event in self._events)):
            changes, self._changes = ranks.from_the_first(self._changes), {}
            if changes and not ranks.is_first():
                _take_over(trainer, changes)

    def _note_changes(self, trainer: Any, event: str) -> None:
        before, after, self._before = self._before, _state(trainer), {}
        if _layers(before) != _layers(after):
            raise YolotuneError(
                f"A callback for {event} has added or removed layers, which the other ranks cannot follow.",
                "Set `ranks: 1` in the plan.",
            )
        weights = _owners(trainer)["weight"]
        for key, value in after.items():
            if key not in before or repr(before[key]) != repr(value):
                self._changes[key] = weights[key[1]].detach().to("cpu", copy=True) if key[2] == "data" else value

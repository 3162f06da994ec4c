"""Sends a job's model object, trainer class and patches to another process, without running the script again."""

import copy
import functools
import importlib
import inspect
import io
import os
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any

import torch
from ultralytics import YOLO
from ultralytics.engine.model import Model
from ultralytics.engine.trainer import BaseTrainer
from ultralytics.utils import callbacks as stock_callbacks

from yolotune.domain import records
from yolotune.domain.errors import InputError
from yolotune.domain.job import PackedUserCode
from yolotune.store import pickles
from yolotune.training.usercode import origin, patches, processes

_LEFT_BEHIND = ("trainer", "predictor", "metrics", "session")


@dataclass(frozen=True)
class _UserCodeBundle:
    patches: list[patches.Patch]
    trainer: Any
    model_class: Any
    model_state: dict[str, Any]
    callbacks: dict[str, list[Any]]
    refusals: dict[str, str]


_received: _UserCodeBundle | None = None


def _load_on_the_cpu(content: bytes) -> Any:
    return torch.load(io.BytesIO(content), map_location="cpu", weights_only=False)


def _without_a_device(value: Any) -> Any:
    """Pickle a GPU tensor so that it loads on the CPU. A child must not open the script's GPU just to read weights."""
    if isinstance(value, torch.Tensor) and value.device.type != "cpu":
        torch.save(value, content := io.BytesIO())
        return _load_on_the_cpu, (content.getvalue(),)
    return NotImplemented


def _counts(member: Any) -> bool:
    return callable(member) or isinstance(member, int | float)


def _code_in(value: Any) -> Iterator[Any]:
    """Yield values that differ between versions of the user's code, but are the same in every run of one version."""
    value = getattr(value, "__func__", value)
    if isinstance(value, CodeType):
        yield value.co_code.hex(), value.co_names
        for inner in value.co_consts:
            yield from _code_in(inner) if isinstance(inner, CodeType | int | float | str) else ()
    elif isinstance(value, type):
        for each in filter(origin.is_outside, value.__mro__):
            yield from (part for member in vars(each).values() if _counts(member) for part in _code_in(member))
        yield value.__qualname__
    elif isinstance(value, FunctionType):
        named = (value.__globals__.get(name) for name in value.__code__.co_names)
        for part in (value.__code__, *(value.__defaults__ or ()), *(n for n in named if isinstance(n, int | float))):
            yield from _code_in(part)
    else:
        yield value if isinstance(value, bool | int | float | str | None) else type(value).__qualname__


def digest(model: Any, trainer: Any, found: list[patches.Patch]) -> str:
    """Return a hash of the network's layers and the user's code.

    Weight values and dataset class names are left out, since they do not change the speed.
    """
    layers = dict.fromkeys(type(layer) for layer in model.model.modules())
    shape = {key: value for key, value in getattr(model.model, "yaml", {}).items() if key not in {"nc", "yaml_file"}}
    code = [trainer, type(model), *layers, *(patch.value for patch in found if origin.is_outside(patch.value))]
    weights = sum(each.numel() for each in model.model.parameters())
    return records.digest(re.sub(r"0x\w+", "", str(shape)), weights, [list(_code_in(each)) for each in code])


def pack(model: Any, trainer: Any, callbacks: bool = False) -> PackedUserCode:
    """Pack the model, trainer class and patches for another process. Raise `InputError` if they cannot be pickled."""
    state = {key: None if key in _LEFT_BEHIND else value for key, value in vars(model).items()}
    state = {key: value for key, value in state.items() if key not in {"callbacks", "train", "tune"}}
    if model.ckpt:  # Ultralytics asks only whether there is one, and whether it can be resumed
        state["ckpt"] = {"epoch": model.ckpt.get("epoch", -1), "optimizer": model.ckpt.get("optimizer") and True}
    bundle = _UserCodeBundle(
        patches.find(),
        trainer,
        type(model),
        state,
        processes.own_callbacks(model) if callbacks else {},
        processes.refusals(model, trainer),
    )
    return PackedUserCode(pickles.packed(bundle, _without_a_device), digest(model, trainer, bundle.patches))


def receive(content: bytes) -> None:
    """Unpack what `pack` made and apply its patches. This process then uses that model and that trainer."""
    global _received
    _received = bundle = pickles.unpacked(content)
    for patch in bundle.patches:
        patch.apply()


def has_received() -> bool:
    return _received is not None


def refusals(model: Any, trainer: Any) -> dict[str, str]:
    """Return `processes.refusals` as the user's own process found them. A trial lacks its callbacks, for example."""
    return _received.refusals if _received else processes.refusals(model, trainer)


def trainer_class(custom: str | None) -> Any:
    """Return the user's trainer class, or None for the default. Call it before `model_for`: it may register layers."""
    if _received and _received.trainer:
        return _received.trainer
    return custom_trainer(custom) if custom else None


def model_for(name: str, task: str | None) -> Any:
    """Return a new model object: a copy of the received one, or else one loaded from `name`."""
    if not _received:
        return YOLO(name, task=task)
    model = object.__new__(_received.model_class)
    vars(model).update(copy.deepcopy(_received.model_state), callbacks=stock_callbacks.get_default_callbacks())
    for event, listed in _received.callbacks.items():
        model.callbacks[event] += listed
    return model


def train_takes_own_keys() -> bool:
    """Return whether `Model.train` is a fork's, which may take keys that Ultralytics would reject."""
    return not origin.is_upstream(inspect.unwrap(Model.train, stop=lambda each: not origin.is_ours(each)))


def train_method(model: Any) -> Callable[..., Any]:
    """Return the model's `train`.

    For a received model it is Ultralytics' own, since the script has run any override.
    """
    return functools.partial(Model.train if _received else type(model).train, model)


def custom_trainer(custom: str) -> Any:
    """Import the user's trainer class from `module:Class`."""
    module, _, name = custom.partition(":")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        found = getattr(importlib.import_module(module), name)
    except Exception as error:
        raise InputError(f"Cannot load the trainer {custom!r}: {error}.", "Give it as module:Class.") from None
    if not (isinstance(found, type) and issubclass(found, BaseTrainer)):
        raise InputError(f"{custom} is not an Ultralytics trainer class.", "Name a subclass of BaseTrainer.")
    return found

"""The parts of Ultralytics' optimizer step, and checks that a trainer has not changed them."""

import functools
import importlib
from typing import Any
from unittest import mock

import torch
from ultralytics.engine.trainer import BaseTrainer
from ultralytics.utils.torch_utils import ModelEMA

from yolotune.training.compat import models
from yolotune.training.seams import Overlay, with_globals
from yolotune.training.usercode.dependencies import Code
from yolotune.training.usercode.origin import is_upstream

_CALLS = ["scaler.unscale_", "clip", "scaler.step", "scaler.update", "optimizer.zero_grad", "ema.update"]
Slot = tuple[dict[str, Any], str]
"""The dict and key under which a layer keeps a tensor. On older releases, validation puts new tensors there."""


@functools.cache
def _clipping_norm(step: Any) -> float | None:
    trainer = mock.MagicMock()
    clipping = Overlay(torch, nn=Overlay(torch.nn, utils=Overlay(torch.nn.utils, clip_grad_norm_=trainer.clip)))
    try:
        with_globals(step, torch=clipping)(trainer)
    except Exception:
        return None
    calls = [name for name, _, _ in trainer.mock_calls if name != "model.parameters" and "__" not in name]
    options = trainer.clip.call_args.kwargs if calls == _CALLS else {}
    return float(options["max_norm"]) if options.keys() == {"max_norm"} else None


def clipping_norm(trainer: Any) -> float | None:
    """Return the gradient clipping norm, found by running the step on a mock. Return None for an unknown step."""
    base: Any = type(trainer).__base__
    step = base.optimizer_step
    return _clipping_norm(step) if step is BaseTrainer.optimizer_step and is_upstream(step) else None


def code_of_a_step(trainer: Any) -> list[Code]:
    return [Code(trainer, ["optimizer_step"]), Code(trainer.optimizer, ["step"]), Code(trainer.ema, ["update"])]


def is_musgd(optimizer: Any) -> bool:
    return type(optimizer).__name__ == "MuSGD"  # older releases have no such class


def is_watched(optimizer: Any) -> bool:
    """Return whether user code runs with each `step()`.

    The wrapper of torch's schedulers only counts, and is ignored.
    """
    wrapper, everyones = vars(optimizer).get("step"), importlib.import_module("torch.optim.optimizer")
    hooks = [getattr(optimizer, f"_optimizer_step_{when}_hooks") for when in ("pre", "post")]
    hooks += [getattr(everyones, f"_global_optimizer_{when}_hooks") for when in ("pre", "post")]
    return any(hooks) or bool(wrapper and "lr_scheduler" not in getattr(wrapper, "__globals__", {}).get("__name__", ""))


def _muon_update(*args: Any) -> Any:
    """Call Ultralytics' Muon update with a momentum of 1 and no Nesterov term, so that it only orthogonalises."""
    return importlib.import_module("ultralytics.optim.muon").muon_update(*args, beta=1.0, nesterov=False)


@functools.cache
def muon_takes_lists() -> bool:
    try:
        return isinstance(_muon_update([torch.ones(2, 2)], [torch.ones(2, 2)]), list)
    except (AttributeError, TypeError):
        return False


def orthogonalised(updates: list[Any], in_one_call: bool) -> list[Any]:
    """Orthogonalise the updates with the installed release's code, since its rounding to bf16 decides the result."""
    if in_one_call:
        return list(_muon_update(updates, updates))
    dense = (update.contiguous() for update in updates)
    return [_muon_update(each, each).reshape(each.shape).to(each.dtype) for each in dense]


def has_stock_average(trainer: Any) -> bool:
    ema = trainer.ema
    return type(ema) is ModelEMA and ema.enabled


def averaged_slots(trainer: Any) -> list[tuple[Slot, Slot]]:
    """Pair each floating-point tensor of the EMA with the network's tensor that it follows."""

    def slot(model: Any, key: str) -> Slot:
        path, _, name = key.rpartition(".")
        layer = model.get_submodule(path)
        return layer._parameters if name in layer._parameters else layer._buffers, name

    keys = [key for key, value in trainer.ema.ema.state_dict().items() if value.dtype.is_floating_point]
    return [(slot(trainer.ema.ema, key), slot(models.network(trainer), key)) for key in keys]


def has_stock_loop(trainer: Any) -> bool:
    return is_upstream(type(trainer).__base__._do_train)  # type: ignore[union-attr]

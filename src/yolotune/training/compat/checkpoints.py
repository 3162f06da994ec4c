"""Runs Ultralytics' own `save_model` on a snapshot of the trainer, and into a folder of our choice."""

import copy
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils._pytree import tree_flatten
from ultralytics.engine.trainer import BaseTrainer

from yolotune.store import pickles
from yolotune.training import device
from yolotune.training.usercode import origin
from yolotune.training.usercode.dependencies import Code

_MEANWHILE = (
    "_do_train", "run_callbacks", "_clear_memory", "_get_memory", "_model_train", "_close_dataloader_mosaic",
    "progress_string", "plot_training_samples", "preprocess_batch", "optimizer_step", "save_metrics",
)  # fmt: skip
_SESSIONS = {"platform": "platform", "hub": "hub_session"}  # these trackers do nothing while the trainer has none


def why_not_in_background(trainer: Any) -> str | None:
    if type(trainer).__base__.save_model is not BaseTrainer.save_model:  # type: ignore[union-attr]
        return "the trainer saves its checkpoints in its own way."
    if running := pickles.modules_being_imported():  # pickling a class of theirs would wait for that import to end
        return f"it trains while {running[0].__name__} is being imported, which another thread may wait for."
    return "a model that is being quantised cannot be copied." if "modelopt" in sys.modules else None


def writes_the_usual_table(trainer: Any) -> bool:
    base: Any = type(trainer).__base__
    return origin.is_upstream(base.save_metrics)


def code_of_saving(trainer: Any) -> list[Code]:
    """Return the saving code, and the code that runs during a background save and might read its files."""
    return [Code(trainer, ["save_model"]), Code(trainer, _MEANWHILE, alone=True)]


def saving_into(trainer: Any, folder: Path) -> Any:
    """Return a copy of the trainer on which `save` writes its files to `folder`."""
    other = copy.copy(trainer)
    other.wdir, other.last, other.best = folder, folder / trainer.last.name, folder / trainer.best.name
    return other


def save(stand_in: Any) -> None:
    BaseTrainer.save_model(stand_in)


def destination(trainer: Any, name: str) -> Path:
    place: Path = {trainer.last.name: trainer.last, trainer.best.name: trainer.best}.get(name, trainer.wdir / name)
    return place


def copy_on_the_host(tensor: Any) -> Any:
    moved = tensor.detach().to("cpu", non_blocking=tensor.is_cuda, copy=True)
    return torch.nn.Parameter(moved, tensor.requires_grad) if isinstance(tensor, torch.nn.Parameter) else moved


def _spared_one_copy(model: Any) -> Any:
    """Make the next `deepcopy` of the model return the model itself. Saving copies it, but it is a copy already."""

    def itself(memo: Any) -> Any:
        del vars(model)["__deepcopy__"]
        return model

    vars(model)["__deepcopy__"] = itself
    return model


def with_average_on_the_host(trainer: Any) -> Any:
    """Return a copy of the trainer with a copy of its EMA in RAM. On a GPU, saving waits twice for each tensor."""
    other = copy.copy(trainer)
    other.ema = copy.copy(trainer.ema)
    other.ema.ema = copy.deepcopy(trainer.ema.ema).to("cpu", non_blocking=trainer.device.type == "cuda")
    device.synchronise(trainer.device)
    return other


def snapshot(trainer: Any) -> Any | None:
    """Return a copy of the trainer with all that saving reads moved to the host. It waits for the device only once.

    Return None if the weights are not finite: Ultralytics then repairs them in place, or skips the checkpoint.
    """
    average, optimizer = trainer.ema.ema, trainer.optimizer.state_dict()
    weights = [*average.parameters(), *average.buffers()]
    attributes = [value for module in average.modules() for value in vars(module).values()]
    tensors = (each for each in (*weights, *attributes, *tree_flatten(optimizer)[0]) if torch.is_tensor(each))
    copies = {id(tensor): copy_on_the_host(tensor) for tensor in tensors}
    device.synchronise(trainer.device)
    if not torch.stack([copies[id(weight)].sum() for weight in weights]).isfinite().all():
        return None
    other, scaler = copy.copy(trainer), trainer.scaler.state_dict()
    other.args, other.metrics, other.stopper = map(copy.copy, (trainer.args, trainer.metrics, trainer.stopper))
    average, optimizer = copy.deepcopy((average, optimizer), copies)
    other.ema = copy.copy(trainer.ema)
    other.ema.ema = _spared_one_copy(average)
    other.optimizer, other.scaler = (
        SimpleNamespace(state_dict=lambda: optimizer),
        SimpleNamespace(state_dict=scaler.copy),
    )
    return other


def may_be_read(trainer: Any, event: str) -> bool:
    """Return whether anything may open the checkpoint's files from this event on."""
    if event == "on_train_epoch_end" or (event == "on_fit_epoch_end" and trainer.stop):
        return True  # by NaN recovery or the final validation, on any rank
    for callback in trainer.callbacks.get(event, ()):
        module = origin.home(callback).rpartition(".")[2] if origin.is_upstream(callback) else None
        idle = module == "base" or (module in _SESSIONS and not getattr(trainer, _SESSIONS[module], None))
        if (
            module is None
            or (event == "on_model_save" and not idle)
            or (module, event) == ("comet", "on_fit_epoch_end")
        ):
            return True
    return False


def contents(file: Path) -> Any:
    """Load a checkpoint for comparison: without its date, and with the model as a state dict."""
    stored = torch.load(file, map_location="cpu", weights_only=False)
    return stored | {"date": None, "ema": stored["ema"].state_dict()}

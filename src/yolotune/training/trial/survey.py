"""Asks torch and Ultralytics about the machine, the model and the job's arguments."""

import copy
import inspect
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from ultralytics import YOLO

from yolotune.domain.errors import InputError
from yolotune.domain.job import TASKS, Job
from yolotune.domain.protocol import Survey
from yolotune.inputs import upstream
from yolotune.training import device
from yolotune.training.compat import environment, models
from yolotune.training.usercode import carry, data, origin, patches


def _load(load: Callable[[], Any], asked: str) -> Any:
    try:
        model = load()
        next(model.model.parameters())
    except Exception as error:
        raise InputError(
            f"Cannot load the model {asked}: {str(error).strip().splitlines()[0] if str(error) else repr(error)}",
            "Name an Ultralytics model such as yolo11n.pt, or give the path of a .pt or .yaml file that it trains. "
            "For layers of your own, use `yolotune run` on the script that registers them.",
        ) from None
    return model


def _as_checkpoint(architecture: str) -> str:
    """Save untrained weights in the scratch folder and return their path, for an argument that needs a checkpoint."""
    file = Path(os.environ["YOLOTUNE_SCRATCH"], f"untrained-{Path(architecture).stem}.pt")
    _load(partial(YOLO, architecture), architecture).save(file)
    return str(file)


def _reads_text(model: Any, job: Job) -> bool:
    """Return whether the model embeds class names, as YOLO-World and YOLOE do. Raise if its text model is missing."""
    if not models.takes_text(model):
        return False
    try:
        copy.deepcopy(model.model).eval().get_text_pe(["object"])
    except Exception as error:
        raise InputError(
            f"{job.model} needs a text model that is not on this machine ({str(error).strip()[:200]}).",
            "Train it once with plain Ultralytics, which fetches that.",
        ) from None
    return True


def survey(job: Job, weights: dict[str, str]) -> Survey:
    """Load the model, check the job, and describe both and the GPUs.

    `weights` maps each argument that names weights to a file on this machine, or else to the architecture's YAML.
    """
    custom = carry.trainer_class(job.trainer)
    # A script's trainer, or a fork's `train`, may take keys of its own.
    if not (carry.has_received() and (custom or carry.train_takes_own_keys())):
        environment.check_accepted({**job.args, "imgsz": job.imgsz, "epochs": job.epochs})
    model = _load(partial(carry.model_for, weights["model"], None), job.model)
    if model.task not in TASKS:
        raise InputError(f"yolotune cannot tune the task {model.task!r}.", f"Use one of: {', '.join(TASKS)}.")
    others = {key: file for key, file in weights.items() if key != "model"}
    trainer = custom or models.stock_trainer(model)
    found = patches.find() if custom or carry.has_received() else []
    return Survey(
        gpus=device.cuda_devices(),
        task=model.task,
        model=weights["model"],
        parameters=sum(parameter.numel() for parameter in model.model.parameters()),
        stride=max(32, int(max(getattr(model.model, "stride", [32])))),
        simulated=bool(getattr(trainer, "simulated", False)),
        other_weights={key: _as_checkpoint(f) if f.endswith(".yaml") else f for key, f in others.items()},
        trainer_file=inspect.getsourcefile(trainer) if job.trainer and not carry.has_received() else None,
        own_code=bool(custom or upstream.is_changed()) or any(origin.is_outside(each.value) for each in found),
        refusals=carry.refusals(model, trainer),
        own_dataset=_reads_text(model, job) or data.reads_its_own_way(trainer, found),
    )

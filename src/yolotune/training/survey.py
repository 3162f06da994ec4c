"""Asks torch and Ultralytics about the machine, the model and the job's arguments."""

import inspect
from pathlib import Path
from typing import Any

from ultralytics import YOLO

from yolotune.domain.errors import InputError
from yolotune.domain.job import TASKS, Job
from yolotune.domain.protocol import Survey
from yolotune.training import apply, device
from yolotune.training.compat import environment, models


def _load(name: str, asked: str) -> Any:
    try:
        model = YOLO(name)
        next(model.model.parameters())
    except Exception as error:
        raise InputError(
            f"Cannot load the model {asked}: {str(error).strip().splitlines()[0] if str(error) else repr(error)}",
            "Name an Ultralytics model such as yolo11n.pt, or give the path of a .pt or .yaml file that it trains.",
        ) from None
    return model


def _as_checkpoint(architecture: str) -> str:
    """Untrained weights in the scratch folder, for an argument that takes no architecture."""
    _load(architecture, architecture).save(file := Path(f"untrained-{Path(architecture).stem}.pt").absolute())
    return str(file)


def survey(job: Job, weights: dict[str, str]) -> Survey:
    """`weights` has, for each argument that names some, the file that is on this machine or else its architecture."""
    environment.check_accepted({**job.args, "imgsz": job.imgsz, "epochs": job.epochs})
    model = _load(weights["model"], job.model)
    if model.task not in TASKS:
        raise InputError(f"yolotune cannot tune the task {model.task!r}.", f"Use one of: {', '.join(TASKS)}.")
    others = {key: file for key, file in weights.items() if key != "model"}
    trainer = models.trainer_class(model, job.trainer)
    return Survey(
        gpus=device.cuda_devices(),
        task=model.task,
        model=weights["model"],
        parameters=sum(parameter.numel() for parameter in model.model.parameters()),
        stride=max(32, int(max(getattr(model.model, "stride", [32])))),
        simulated=bool(getattr(trainer, "simulated", False)),
        unsupported=apply.unsupported_knobs(),
        other_weights={key: _as_checkpoint(f) if f.endswith(".yaml") else f for key, f in others.items()},
        trainer_file=inspect.getsourcefile(trainer) if job.trainer else None,
    )

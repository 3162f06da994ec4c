"""Asks torch and Ultralytics about the machine, the model and the job's arguments."""

import re
from pathlib import Path

from ultralytics import YOLO
from ultralytics.cfg import get_cfg
from ultralytics.utils import SETTINGS

from yolotune.domain.errors import InputError
from yolotune.domain.job import TASKS, Job
from yolotune.domain.protocol import Survey
from yolotune.training import device, internals


def _obtainable(model: str) -> str:
    """Weights that are on disk, or else their architecture."""
    if not model.endswith(".pt") or Path(model).exists():
        return model
    for name in (model, re.sub(r"^(yolov[35].*?)u?\.pt$", r"\1u.pt", model)):
        if (stored := Path(SETTINGS["weights_dir"]) / name).exists():
            return str(stored)
    return re.sub(r"(u|-oiv7)?\.pt$", ".yaml", model)


def survey(job: Job) -> Survey:
    try:
        get_cfg(overrides={**job.args, "imgsz": job.imgsz, "epochs": job.epochs})
    except (SyntaxError, TypeError, ValueError) as error:
        raise InputError(f"Ultralytics rejects an argument: {str(error).strip()}", "Correct or drop it.") from None
    name = _obtainable(job.model)
    try:
        model = YOLO(name)
        parameters = sum(parameter.numel() for parameter in model.model.parameters())
    except Exception as error:
        raise InputError(
            f"Cannot load the model {job.model}: {str(error).strip().splitlines()[0] if str(error) else repr(error)}",
            "Name an Ultralytics model such as yolo11n.pt, or give the path of a .pt or .yaml file that it trains.",
        ) from None
    if model.task not in TASKS:
        raise InputError(f"yolotune cannot tune the task {model.task!r}.", f"Use one of: {', '.join(TASKS)}.")
    return Survey(
        gpus=device.cuda_devices(),
        task=model.task,
        model=name,
        parameters=parameters,
        stride=max(32, int(max(getattr(model.model, "stride", [32])))),
        simulated=bool(getattr(internals.trainer_class(model, job.trainer), "simulated", False)),
        unsupported=internals.unsupported_knobs(),
    )

"""Builds the job and the context for one call of `model.train(...)`."""

import contextlib
import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from yolotune.api.start import downloads
from yolotune.api.start.prepare import prepare
from yolotune.domain.errors import InputError
from yolotune.domain.job import Context
from yolotune.domain.machine import Machine
from yolotune.domain.placement import choose_device
from yolotune.inputs import models
from yolotune.inputs.arguments import job_of
from yolotune.inputs.cfg import read_cfg
from yolotune.inputs.checks import check_args
from yolotune.probe import probe_machine
from yolotune.probe.software import probe_software
from yolotune.training import device
from yolotune.training.compat import environment
from yolotune.training.compat import models as trainers
from yolotune.training.usercode import carry, data, patches


@dataclass(frozen=True)
class Call:
    model: Any
    trainer: Any
    """The script's own trainer class, or None."""
    args: dict[str, Any]


def merged_arguments(call: Call) -> dict[str, Any]:
    """Merge arguments as Ultralytics does: the call's override the `cfg=` file's or, without one, the model's."""
    remembered = {key: value for key, value in call.model.overrides.items() if key != "data"}
    return (read_cfg(Path(call.args["cfg"])) if call.args.get("cfg") else remembered) | call.args


def arguments(call: Call) -> dict[str, Any]:
    merged = merged_arguments(call)
    if not (call.trainer or carry.train_takes_own_keys()):  # a custom trainer may accept extra keys too
        environment.check_accepted(merged)
    for key, value in merged.items():
        with contextlib.suppress(InputError):
            merged[key] = check_args({key: value})[key]
    return {key: value for key, value in merged.items() if key not in {"cfg", "model", "task"}}


def _machine() -> Machine:
    """Probe the machine, and list its GPUs as torch sees them. Ultralytics follows torch, and NVML may disagree."""
    machine = probe_machine()
    if not machine.gpus:
        return dataclasses.replace(machine, gpus=device.cuda_devices())
    return machine if probe_software().torch_cuda else dataclasses.replace(machine, gpus=())


def context_without_dataset(call: Call) -> Context:
    machine, job = _machine(), job_of(arguments(call))
    named = choose_device(machine, job.device or ("0" if machine.gpus else "cpu"))  # as Ultralytics chooses
    job = dataclasses.replace(job, model=models.name_of(call.model), task=call.model.task, device=named)
    context = prepare(dataclasses.replace(job, data=None), machine)[0]
    return dataclasses.replace(context, job=job, parameters=sum(each.numel() for each in call.model.model.parameters()))


def add_dataset(call: Call, context: Context) -> tuple[Context, str]:
    """Return the context with the dataset's description added, and a hash of the user's code."""
    if not isinstance(call.args.get("data", context.job.data), str | Path):
        raise InputError("The call names no single dataset.", "Give data= one file or folder.")
    found, trainer = patches.find(), call.trainer or trainers.stock_trainer(call.model)
    own = data.reads_its_own_way(trainer, found) or trainers.takes_text(call.model)
    job = dataclasses.replace(context.job, own_dataset=own)
    described = downloads.read_with_dataset(job, lambda: prepare(job, context.machine, seconds=0.5)[0])
    return dataclasses.replace(described, parameters=context.parameters), carry.digest(call.model, call.trainer, found)

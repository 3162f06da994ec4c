"""A config or a plan, as a command or a script for somewhere else."""

import math
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

from yolotune.domain.errors import InputError
from yolotune.domain.placement import gpu_indices
from yolotune.domain.result import Plan
from yolotune.domain.settings import Settings
from yolotune.domain.units import whole_gib
from yolotune.inputs.arguments import parse_pairs
from yolotune.report.words import printable

_HEADROOM = 0.85


def _needs_launcher(plan: Plan) -> bool:
    s = plan.settings
    if s is None or plan.trainer:
        return bool(plan.trainer)
    stock = Settings(batch=s.batch, cache=s.cache, device=s.device, compile=s.compile, deterministic=s.deterministic)
    return bool(s.differences(stock).keys() - ({"amp", "ranks"} if s.kind == "cuda" else set()))


def _survives(key: str, value: Any) -> bool:
    """`yolo` strips each word, joins those that open a bracket, and reads most values as Python."""
    if not isinstance(value, str) or key == "device":
        return True
    whole = value == value.strip().rstrip(",=") and value.count("[") == value.count("]") and value.lower() != "none"
    return bool(value) and whole and (key in {"name", "project"} or parse_pairs([f"x={value}"])["x"] == value)


def _yolo_words(plan: Plan, file: Path) -> list[str]:
    if not (odd := [key for key, value in plan.train.items() if not _survives(key, value)]):
        return ["yolo", "train", *(f"{key}={value}" for key, value in plan.train.items())]
    if plan.settings:
        raise InputError(f"`yolo` would misread this plan's {odd[0]} on a command line.", "Export the config instead.")
    return ["yolo", "train", f"cfg={file}"]


def _command(plan: Plan, file: Path) -> str:
    return shlex.join(["yolotune", "train", str(file)] if _needs_launcher(plan) else _yolo_words(plan, file))


def _gpus(plan: Plan) -> list[str]:
    return gpu_indices(plan.train.get("device"))


def _own_gpus(plan: Plan) -> str:
    """Inside a container or a Slurm job, the granted GPUs count from 0."""
    return f" device={','.join(map(str, range(len(_gpus(plan)))))}" if _gpus(plan) else ""


def _cpus(plan: Plan) -> int:
    return plan.measured.cpus or max(1, len(_gpus(plan))) * (int(plan.train.get("workers", 8)) + 2)


def as_yolo(plan: Plan, file: Path) -> str:
    lost = f"# Only `yolotune train` applies all of this plan ({plan.settings}), so this will be slower.\n"
    return lost * _needs_launcher(plan) + shlex.join(_yolo_words(plan, file))


def as_python(plan: Plan, file: Path) -> str:
    args = {key: value for key, value in plan.train.items() if key not in {"model", "task"}}
    head = (
        'from ultralytics import YOLO\n\nif __name__ == "__main__":\n'
        + f"    model = YOLO({plan.train.get('model')!r})\n"
    )
    if _needs_launcher(plan):
        return f"import yolotune\n{head}    yolotune.apply({str(file)!r}, model)\n    model.train()"
    return head + "    model.train(\n" + "".join(f"        {key}={value!r},\n" for key, value in args.items()) + "    )"


def as_docker(plan: Plan, file: Path) -> str:
    measured, launcher, model = plan.measured, _needs_launcher(plan), str(plan.train.get("model"))
    flags = ["--rm", f"--cpus={_cpus(plan)}", f"--shm-size={whole_gib((measured.shm_bytes or 2 << 30) / _HEADROOM)}g"]
    if measured.ram_bytes:
        flags.append(f"--memory={whole_gib(measured.ram_bytes / _HEADROOM)}g")
    if _gpus(plan):
        flags.append(f'--gpus="device={",".join(_gpus(plan))}"')
    folders = measured.folders or [str(Path(data).parent) for data in [plan.train.get("data")] if data]
    for path in (*folders, str(file), *[model] * Path(model).is_absolute()):
        quoted = path.replace('"', '""')  # --mount reads its value as a CSV record
        flags.append(f'--mount=type=bind,"source={quoted}","target={quoted}"')
    image = '"${IMAGE:?set IMAGE to one with Ultralytics and yolotune}"'
    if not launcher:
        image = '"${IMAGE:-ultralytics/ultralytics:latest' + ("" if _gpus(plan) else "-cpu") + '}"'
    output = "" if "project" in plan.train else " project=/work/runs"
    lines = [
        "docker run",
        *map(shlex.quote, flags),
        '-v "$PWD":/work -w /work',
        image,
        _command(plan, file) + _own_gpus(plan) + output,
    ]
    return " \\\n  ".join(lines)


def as_slurm(plan: Plan, file: Path) -> str:
    measured, options = plan.measured, ["--job-name=yolo", "--nodes=1", "--ntasks=1", f"--cpus-per-task={_cpus(plan)}"]
    if measured.ram_bytes:
        options.append(f"--mem={whole_gib(measured.ram_bytes / _HEADROOM)}G")
    if _gpus(plan):
        options.append(f"--gres=gpu:{len(_gpus(plan))}")
    if measured.job_seconds:
        options.append(
            f"--time={math.ceil(1.3 * measured.job_seconds / 60) + 10}  # minutes: the projection, 30% more, and 10"
        )
    return "\n".join(
        ["#!/bin/bash", *(f"#SBATCH {option}" for option in options), "", _command(plan, file) + _own_gpus(plan)]
    )


def _as_standalone(script: str, plan: Plan, file: Path) -> str:
    args, gpus = plan.train, _gpus(plan)
    start = [
        "python",
        *(["-m", "torch.distributed.run", f"--nproc_per_node={len(gpus)}"] if len(gpus) > 1 else []),
        script,
    ]
    names = {
        "data": "data",
        "imgsz": "imgsz",
        "epochs": "epochs",
        "batch": "batch-size",
        "workers": "workers",
        "device": "device",
    }
    flags = [word for key, flag in names.items() if key in args for word in (f"--{flag}", str(args[key]))]
    if cache := args.get("cache"):  # these scripts read `--cache False` as a RAM cache
        flags += ["--cache", "disk" if cache == "disk" else "ram"]
    note = (
        f"# Translated from {printable(file.name)}, not measured: this script has another model and loader, "
        "and no AMP switch.\n"
    )
    return (
        note
        + "# Add your own --weights and --cfg."
        + " For a GELAN model, use train.py." * ("dual" in script)
        + "\n"
        + shlex.join(start + flags)
    )


FORMS: dict[str, Callable[[Plan, Path], str]] = {
    "yolo": as_yolo,
    "python": as_python,
    "yolov5": lambda plan, file: _as_standalone("train.py", plan, file),
    "yolov9": lambda plan, file: _as_standalone("train_dual.py", plan, file),
    "docker": as_docker,
    "slurm": as_slurm,
}


def export(plan: Plan, file: Path, form: str) -> str:
    if form not in FORMS:
        raise InputError(f"{form!r} is not a form to export to.", f"Choose among {', '.join(FORMS)}.")
    return FORMS[form](plan, file.absolute()) + "\n"

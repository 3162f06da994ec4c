"""Exports a config or a plan as a shell command, a Python script, a Docker command or a Slurm script."""

import math
import os
import platform
import shlex
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from yolotune import knobs
from yolotune.domain.errors import InputError
from yolotune.domain.placement import gpu_indices
from yolotune.domain.result import Measured, Plan
from yolotune.domain.shell import Shell, printable
from yolotune.domain.units import whole_gib, with_headroom
from yolotune.inputs import features, paths
from yolotune.inputs.arguments import job_of, parse_pairs

_POSIX = Shell("Linux")  # Docker and Slurm exports always target Linux, whichever system writes them
_SCRIPTS = {
    "yolov5": {"detect": "train.py", "segment": "segment/train.py", "classify": "classify/train.py"},
    "yolov9": {"detect": "train_dual.py", "segment": "segment/train_dual.py", "classify": "classify/train.py"},
}


def _needs_launcher(plan: Plan) -> bool:
    context = plan.as_measured(job_of(plan.train), features.names())
    return bool(plan.trainer or (plan.settings and not knobs.is_stock(context, plan.settings)))


def _omission_comments(plan: Plan, launched: bool, shell: Shell = _POSIX) -> str:
    """Return comment lines that say which parts of the plan the export leaves out."""
    trainer = (None if launched else plan.trainer) or (None if plan.trainer else plan.measured.trainer)
    lines = [f"This leaves out your trainer {trainer}, which `yolotune train` runs from the plan."] * bool(trainer)
    lines += [f"Add {key}=: it held Python objects, which no file can store." for key in plan.measured.unsaved]
    if not launched and _needs_launcher(replace(plan, trainer=None)):
        lines.append(f"Only `yolotune train` applies all of this plan ({plan.settings}), so this will be slower.")
    return "".join(shell.comment(printable(line)) + "\n" for line in lines)


def _survives_command_line(key: str, value: Any) -> bool:
    """Return whether `yolo` would read this argument back unchanged from a command line.

    `yolo` strips each word, joins words after an open bracket, and parses most values as Python.
    """
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        return False
    if not isinstance(value, str) or key == "device":
        return True
    whole = value == value.strip().rstrip(",=") and value.count("[") == value.count("]") and value.lower() != "none"
    return bool(value) and whole and (key in {"name", "project"} or parse_pairs([f"x={value}"])["x"] == value)


def _yolo_words(plan: Plan, file: Path) -> list[str]:
    if not (odd := [key for key, value in plan.train.items() if not _survives_command_line(key, value)]):
        return ["yolo", "train", *(f"{key}={value}" for key, value in plan.train.items())]
    if plan.settings:
        raise InputError(f"`yolo` would misread this plan's {odd[0]} on a command line.", "Export the config instead.")
    return ["yolo", "train", f"cfg={file}"]


def _command(plan: Plan, file: Path) -> str:
    return shlex.join(["yolotune", "train", str(file)] if _needs_launcher(plan) else _yolo_words(plan, file))


def _gpus(plan: Plan) -> list[str]:
    """Return the plan's GPU indices. A config from a machine with one GPU names no device, which means GPU 0."""
    return gpu_indices(plan.train.get("device") or ("0" if plan.measured.gpus else "cpu"))


def _own_gpus(plan: Plan) -> str:
    """Return the `device=` argument for a container or a Slurm job, where the granted GPUs are numbered from 0."""
    return f" device={','.join(map(str, range(len(_gpus(plan)))))}" if _gpus(plan) else ""


def _cpus(plan: Plan) -> int:
    return plan.measured.cpus or max(1, len(_gpus(plan))) * (int(plan.train.get("workers", 8)) + 2)


def _host_gpus(plan: Plan) -> list[str]:
    """Return the plan's GPUs as the host numbers them, for Docker. A plan counts within CUDA_VISIBLE_DEVICES."""
    visible = (os.environ.get("CUDA_VISIBLE_DEVICES") or plan.measured.visible_devices or "").replace(" ", "")
    if not visible:
        return _gpus(plan)
    if any(int(index) > visible.count(",") for index in _gpus(plan)):
        raise InputError(
            f"The plan's device {','.join(_gpus(plan))} is not among CUDA_VISIBLE_DEVICES={visible}.",
            "Set that variable as it was for the sweep.",
        )
    return [visible.split(",")[int(index)] for index in _gpus(plan)]


def _memory_gib(measured: Measured) -> int:
    """Return the memory limit to request. It includes the page cache; otherwise every epoch would read from disk."""
    return whole_gib(with_headroom(measured.ram_bytes or 0, measured.headroom) + (measured.page_cache_bytes or 0))


def _job_seconds(plan: Plan) -> float | None:
    """Return the job's expected duration, allowing for edits to the file's `time` or `epochs` since the sweep."""
    job, measured = job_of(plan.train), plan.measured
    if job.training_seconds or not measured.job_seconds:
        return job.training_seconds
    return measured.job_seconds * max(1.0, job.epochs / (measured.epochs or job.epochs))


def as_yolo(plan: Plan, file: Path) -> str:
    shell = Shell(platform.system())
    return _omission_comments(plan, launched=False, shell=shell) + shell.command(_yolo_words(plan, file))


def as_python(plan: Plan, file: Path) -> str:
    args = {key: value for key, value in plan.train.items() if key not in {"model", "task"}}
    head = (
        _omission_comments(plan, launched=True)
        + 'from ultralytics import YOLO\n\nif __name__ == "__main__":\n'
        + f"    model = YOLO({plan.train.get('model')!r})\n"
    )
    if _needs_launcher(plan):
        return f"import yolotune\n{head}    yolotune.apply({str(file)!r}, model)\n    model.train()"
    return head + "    model.train(\n" + "".join(f"        {key}={value!r},\n" for key, value in args.items()) + "    )"


def as_docker(plan: Plan, file: Path) -> str:
    measured, launcher = plan.measured, _needs_launcher(plan)
    flags = [
        "--rm",
        f"--cpus={_cpus(plan)}",
        f"--shm-size={whole_gib(with_headroom(measured.shm_bytes or 2 << 30, measured.headroom))}g",
    ]
    if measured.ram_bytes:
        flags.append(f"--memory={_memory_gib(measured)}g")
    if _gpus(plan):
        flags.append(f'--gpus="device={",".join(_host_gpus(plan))}"')
    folders = measured.folders or [str(Path(data).parent) for data in [plan.train.get("data")] if data]
    named = [plan.stage_dir, *(plan.train.get(key) for key in (*paths.WEIGHTS, "project", "save_dir"))]
    for path in dict.fromkeys((*folders, str(file), *(p for p in named if isinstance(p, str) and os.path.isabs(p)))):
        quoted = path.replace('"', '""')  # --mount reads its value as a CSV record
        flags.append(f'--mount=type=bind,"source={quoted}","target={quoted}"')
    image = '"${IMAGE:?set IMAGE to one with Ultralytics and yolotune}"'
    if not launcher:
        image = '"${IMAGE:-ultralytics/ultralytics:latest' + ("" if _gpus(plan) else "-cpu") + '}"'
    # Recent releases put a relative project under their own runs folder, which is deleted with the container.
    project = str(plan.train.get("project") or "runs")
    output = "" if os.path.isabs(project) else " " + shlex.quote(f"project=/work/{project}")
    lines = [
        "docker run",
        *map(shlex.quote, flags),
        '-v "$PWD":/work -w /work',
        image,
        _command(plan, file) + _own_gpus(plan) + output,
    ]
    return _omission_comments(plan, launched=True) + " \\\n  ".join(lines)


def as_slurm(plan: Plan, file: Path) -> str:
    measured, options = plan.measured, ["--job-name=yolo", "--nodes=1", "--ntasks=1", f"--cpus-per-task={_cpus(plan)}"]
    if measured.ram_bytes:
        options.append(f"--mem={_memory_gib(measured)}G")
    if _gpus(plan):
        options.append(f"--gres=gpu:{len(_gpus(plan))}")
    if seconds := _job_seconds(plan):
        options.append(f"--time={math.ceil(1.3 * seconds / 60) + 10}  # minutes: the projection, 30% more, and 10")
    return "\n".join(
        [
            "#!/bin/bash",
            *(f"#SBATCH {option}" for option in options),
            "",
            _omission_comments(plan, launched=True) + _command(plan, file) + _own_gpus(plan),
        ]
    )


def _as_standalone(repository: str, plan: Plan, file: Path) -> str:
    args, gpus, task = plan.train, _gpus(plan), job_of(plan.train).task
    if not (script := _SCRIPTS[repository].get(task)):
        raise InputError(f"The {repository} repository has no script for the task {task}.", "Export --to yolo.")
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
    notes = (
        f"Translated from {printable(file.name)}, not measured: this script has another model and loader, "
        "and no AMP switch.",
        ("Add your own --model." if task == "classify" else "Add your own --weights and --cfg.")
        + f" For a GELAN model, use {script.replace('_dual', '')}." * ("dual" in script),
    )
    shell = Shell(platform.system())
    return "\n".join([*map(shell.comment, notes), shell.command(start + flags)])


FORMS: dict[str, Callable[[Plan, Path], str]] = {
    "yolo": as_yolo,
    "python": as_python,
    "yolov5": lambda plan, file: _as_standalone("yolov5", plan, file),
    "yolov9": lambda plan, file: _as_standalone("yolov9", plan, file),
    "docker": as_docker,
    "slurm": as_slurm,
}

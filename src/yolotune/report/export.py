"""Exports a config or a plan as a shell command, a Python script, a Docker command or a Slurm script."""

import itertools
import math
import os
import platform
import shlex
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from yolotune import knobs
from yolotune.domain.errors import InputError
from yolotune.domain.options import AUTO
from yolotune.domain.placement import is_untunable, parse_device
from yolotune.domain.result import Measured, Plan
from yolotune.domain.shell import Shell, printable
from yolotune.domain.units import whole_gib, with_headroom
from yolotune.inputs import features, paths
from yolotune.inputs.arguments import job_of, parse_pairs

_POSIX = Shell("Linux")  # Docker and Slurm exports always target Linux, whichever system writes them
_WARNING_SECONDS = 90  # Slurm may send its signal up to a minute earlier
_REQUEUE = """\
# Before the time limit, go back into the queue. The same command then goes on from the last finished epoch.
requeue() {
  if [ "${SLURM_RESTART_COUNT:-0}" -lt 50 ]; then  # or a job whose epoch never fits would do so for ever
    scontrol requeue "$SLURM_JOB_ID"
  fi
}
trap requeue USR1
"""
_WAIT = """\
training=$!
while kill -0 "$training" 2>/dev/null; do wait "$training"; done  # a signal ends `wait`
wait "$training\""""
_SCRIPTS = {
    "yolov5": {"detect": "train.py", "segment": "segment/train.py", "classify": "classify/train.py"},
    "yolov9": {"detect": "train_dual.py", "segment": "segment/train_dual.py", "classify": "classify/train.py"},
}


@dataclass(frozen=True)
class Export:
    plan: Plan
    """The plan that is to run, with `given` applied."""
    file: Path | None
    """Its file. There is none if its settings were estimated for another machine."""
    given: dict[str, Any] = field(default_factory=dict)
    """The arguments that override the file's."""
    notes: tuple[str, ...] = ()
    workdir: Path | None = None
    """The folder from which the dataset's relative `path:` is found."""
    system: str = field(default_factory=lambda: platform.system())
    """The operating system that is to run it."""

    def but(self, args: dict[str, Any]) -> "Export":
        changed = {key: value for key, value in args.items() if value != self.plan.train.get(key)}
        return replace(self, plan=replace(self.plan, train=self.plan.train | changed), given=self.given | changed)


def _needs_launcher(plan: Plan) -> bool:
    context = plan.as_measured(job_of(plan.train), features.names())
    return bool(plan.trainer or (plan.settings and not knobs.is_stock(context, plan.settings)))


def _comments(export: Export, launched: bool, shell: Shell = _POSIX) -> str:
    """Return comment lines that say what the export rests on, and which parts of the plan it leaves out."""
    plan = export.plan
    trainer = (None if launched else plan.trainer) or (None if plan.trainer else plan.measured.trainer)
    lines = [f"This leaves out your trainer {trainer}, which `yolotune train` runs from the plan."] * bool(trainer)
    lines += [f"Add {key}=: it held Python objects, which no file can store." for key in plan.measured.unsaved]
    if not launched and _needs_launcher(replace(plan, trainer=None)):
        lines.append(f"Only `yolotune train` applies all of this plan ({plan.settings}), so this will be slower.")
    return "".join(shell.comment(printable(line)) + "\n" for line in (*export.notes, *lines))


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


def _pairs(args: dict[str, Any]) -> list[str]:
    return [f"{key}={value}" for key, value in args.items()]


def _yolo_words(export: Export) -> list[str]:
    args = {key: value for key, value in export.plan.train.items() if key != "device" or value is not None}
    if not (odd := [key for key, value in args.items() if not _survives_command_line(key, value)]):
        return ["yolo", "train", *_pairs(args)]
    if export.plan.settings or not export.file or odd[0] in export.given:
        raise InputError(
            f"`yolo` would misread this {odd[0]} on a command line.", "Put it in a config, and export that."
        )
    return ["yolo", "train", f"cfg={export.file}", *_pairs(export.given)]


def _command(export: Export) -> str:
    launched = ["yolotune", "train", str(export.file), *_pairs(export.given)]
    return shlex.join(launched if _needs_launcher(export.plan) else _yolo_words(export))


def gpus_of(plan: Plan) -> list[str]:
    """Return the indices of the GPUs that the job uses.

    A file that names no device trains on the first GPU, unless it comes from a machine without one.
    """
    device = parse_device(plan.train.get("device")) or ("cpu" if plan.measured.cpus and not plan.measured.gpus else "0")
    parts = [] if device in {"cpu", "mps"} or is_untunable(device) else device.split(",")
    spare = (str(index) for index in itertools.count() if str(index) not in parts)
    return [next(spare) if part == "-1" else part for part in parts]


def _on_its_own_gpus(export: Export) -> Export:
    """Name the GPUs as a container or a Slurm job has them, numbered from 0."""
    count = len(gpus_of(export.plan))
    return export.but({"device": ",".join(map(str, range(count)))}) if count else export


def _cpus(plan: Plan) -> int:
    return plan.measured.cpus or max(1, len(gpus_of(plan))) * (int(plan.train.get("workers", 8)) + 2)


def _host_gpus(plan: Plan) -> list[str]:
    """Return the plan's GPUs as the host numbers them, for Docker. A plan counts within CUDA_VISIBLE_DEVICES."""
    here = None if plan.measured.estimate else os.environ.get("CUDA_VISIBLE_DEVICES")
    visible = (here or plan.measured.visible_devices or "").replace(" ", "")
    if not visible:
        return gpus_of(plan)
    if any(int(index) > visible.count(",") for index in gpus_of(plan)):
        raise InputError(
            f"The plan's device {','.join(gpus_of(plan))} is not among CUDA_VISIBLE_DEVICES={visible}.",
            "Set that variable as it was for the sweep.",
        )
    return [visible.split(",")[int(index)] for index in gpus_of(plan)]


def _memory_gib(measured: Measured) -> int:
    """Return the memory limit to request. It includes the page cache; otherwise every epoch would read from disk."""
    return whole_gib(with_headroom(measured.ram_bytes or 0, measured.headroom) + (measured.page_cache_bytes or 0))


def _job_seconds(plan: Plan) -> float | None:
    """Return the job's expected duration, allowing for edits to the file's `time` or `epochs` since the sweep."""
    job, measured = job_of(plan.train), plan.measured
    if job.training_seconds or not measured.job_seconds:
        return job.training_seconds
    return measured.job_seconds * max(1.0, job.epochs / (measured.epochs or job.epochs))


def as_yolo(export: Export) -> str:
    shell = Shell(export.system)
    return _comments(export, launched=False, shell=shell) + shell.command(_yolo_words(export))


def as_python(export: Export) -> str:
    plan = export.plan
    args = {key: value for key, value in plan.train.items() if key not in {"model", "task"}}
    head = (
        _comments(export, launched=True)
        + 'from ultralytics import YOLO\n\nif __name__ == "__main__":\n'
        + f"    model = YOLO({plan.train.get('model')!r})\n"
    )
    if _needs_launcher(plan):
        given = ", ".join(f"{key}={args[key]!r}" for key in export.given if key in args)
        return f"import yolotune\n{head}    yolotune.apply({str(export.file)!r}, model)\n    model.train({given})"
    return head + "    model.train(\n" + "".join(f"        {key}={value!r},\n" for key, value in args.items()) + "    )"


def as_docker(export: Export) -> str:
    plan, measured, launcher = export.plan, export.plan.measured, _needs_launcher(export.plan)
    flags = [
        "--rm",
        f"--cpus={_cpus(plan)}",
        f"--shm-size={whole_gib(with_headroom(measured.shm_bytes or 2 << 30, measured.headroom))}g",
    ]
    if measured.ram_bytes:
        flags.append(f"--memory={_memory_gib(measured)}g")
    if gpus_of(plan):
        flags.append(f'--gpus="device={",".join(_host_gpus(plan))}"')
    folders = measured.folders or [str(Path(data).parent) for data in [plan.train.get("data")] if data]
    outputs = [plan.stage_dir, *(plan.train.get(key) for key in ("project", "save_dir"))]
    named = (*folders, export.file, export.workdir, *map(plan.train.get, paths.WEIGHTS), *outputs)
    mounts = [str(path) for path in named if isinstance(path, str | Path) and os.path.isabs(path)]
    for path in dict.fromkeys(mounts):
        quoted = path.replace('"', '""')  # --mount reads its value as a CSV record
        flags.append(f'--mount=type=bind,"source={quoted}","target={quoted}"')
    image = '"${IMAGE:?set IMAGE to one with Ultralytics and yolotune}"'
    if not launcher:
        image = '"${IMAGE:-ultralytics/ultralytics:latest' + ("" if gpus_of(plan) else "-cpu") + '}"'
    # Recent releases put a relative project under their own runs folder, which is deleted with the container.
    project = str(plan.train.get("project") or "runs")
    inside = export.but({"project": project if os.path.isabs(project) else f"/work/{project}"})
    lines = [
        "docker run",
        *map(shlex.quote, flags),
        f'-v "$PWD":/work -w {shlex.quote(str(export.workdir or "/work"))}',
        image,
        _command(_on_its_own_gpus(inside)),
    ]
    if created := [path for path in mounts if path in outputs]:  # Docker mounts only what exists
        lines.insert(0, f"{shlex.join(['mkdir', '-p', *created])} &&")
    return _comments(export, launched=True) + " \\\n  ".join(lines)


def _slurm_command(export: Export) -> str:
    """Return a command that goes on after a stop, and stays within the GPUs that Slurm grants."""
    export = _on_its_own_gpus(export)
    export = export.but({"resume": export.plan.train.get("resume") or AUTO})
    args = export.given if export.file else export.plan.train
    return shlex.join(["yolotune", "train", *[str(export.file)] * bool(export.file), *_pairs(args)])


def as_slurm(export: Export) -> str:
    plan = export.plan
    measured, options = plan.measured, ["--job-name=yolo", "--nodes=1", "--ntasks=1", f"--cpus-per-task={_cpus(plan)}"]
    if measured.ram_bytes:
        options.append(f"--mem={_memory_gib(measured)}G")
    if gpus_of(plan):
        options.append(f"--gres=gpu:{len(gpus_of(plan))}")
    if seconds := _job_seconds(plan):
        options.append(f"--time={math.ceil(1.3 * seconds / 60) + 10}  # minutes: the projection, 30% more, and 10")
    options += ["--requeue", "--open-mode=append", f"--signal=B:USR1@{_WARNING_SECONDS}"]
    return "\n".join(
        [
            "#!/bin/bash",
            *(f"#SBATCH {option}" for option in options),
            "",
            _REQUEUE,
            f"{_comments(export, launched=True)}{_slurm_command(export)} &",
            _WAIT,
        ]
    )


def _as_standalone(repository: str, export: Export) -> str:
    plan, source = export.plan, export.file.name if export.file else "an estimate"
    args, gpus, task = plan.train, gpus_of(plan), job_of(plan.train).task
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
    }
    flags = [word for key, flag in names.items() if key in args for word in (f"--{flag}", str(args[key]))]
    flags += ["--device", ",".join(gpus) or str(args.get("device"))] * (args.get("device") is not None)
    if cache := args.get("cache"):  # these scripts read `--cache False` as a RAM cache
        flags += ["--cache", "disk" if cache == "disk" else "ram"]
    lost = [key for key in args if key not in {*names, "model", "task", "device", "cache", "amp"}]
    notes = (
        f"Translated from {printable(source)}, not measured: this script has another model and loader, "
        "and no AMP switch.",
        ("Add your own --model." if task == "classify" else "Add your own --weights and --cfg.")
        + f" For a GELAN model, use {script.replace('_dual', '')}." * ("dual" in script),
        *[printable(f"These arguments have no flag here: {', '.join(map(str, lost))}.")] * bool(lost),
        *map(printable, export.notes),
    )
    shell = Shell(export.system)
    return "\n".join([*map(shell.comment, notes), shell.command(start + flags)])


FORMS: dict[str, Callable[[Export], str]] = {
    "yolo": as_yolo,
    "python": as_python,
    "yolov5": lambda export: _as_standalone("yolov5", export),
    "yolov9": lambda export: _as_standalone("yolov9", export),
    "docker": as_docker,
    "slurm": as_slurm,
}

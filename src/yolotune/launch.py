"""Trains with a config or a plan: `yolotune train`, and the same from Python."""

import dataclasses
import functools
import os
import sys
from pathlib import Path
from typing import Any

from yolotune import storage
from yolotune.advice import drift
from yolotune.dataset.layout import resolve
from yolotune.domain.errors import InputError
from yolotune.domain.job import Job
from yolotune.domain.machine import Machine
from yolotune.domain.placement import choose_device, gpu_indices, rank_cores
from yolotune.domain.result import Plan
from yolotune.domain.settings import Settings
from yolotune.inputs import models
from yolotune.inputs.arguments import build_job, check_args, parse_device, read_cfg
from yolotune.inputs.saved import read_plan
from yolotune.prepare import staging_home
from yolotune.probe import probe_machine
from yolotune.probe.software import probe_software
from yolotune.report.staging import staging_progress, staging_summary


def _say(message: str) -> None:
    print(f"yolotune: {message}", file=sys.stderr, flush=True)


def _followed(settings: Settings, args: dict[str, Any], given: dict[str, Any]) -> Settings | None:
    """The plan's settings, after the user's own `workers=`, `amp=`, `batch=` and `device=`."""
    changes = {"workers": given["workers"]} if "workers" in given else {}
    if "amp" in given and given["amp"] != "bf16":
        changes["amp"] = "off" if settings.kind != "cuda" else settings.amp
    if "batch" in given:
        changes |= {"batch": args["batch"], "val_batch": None}
    moved = dataclasses.replace(settings, **changes, device=args["device"])
    if moved.kind != settings.kind:
        _say(f"The plan is for the device {settings.device}, so on {moved.device} only its Ultralytics keys apply.")
        return None
    return dataclasses.replace(moved, ranks=len(moved.device.split(","))) if moved.kind == "cuda" else moved


def _staged(job: Job, home: str | None, machine: Machine) -> str:
    from yolotune.dataset.stage import stage

    layout = resolve(str(job.data), job.task, job.arg("split"))
    out = staging_home(home) / f"{layout.root.name}-{job.imgsz}-{storage.digest(str(layout.data), job.sizing)[:8]}"
    _say(f"Staging the dataset in {out}")
    with staging_progress() as progress:
        staged = stage(layout, job, out, machine.cpu.usable, progress=progress)
    _say(staging_summary(staged.images, staged.written, staged.bytes, staged.seconds, staged.unreadable, out))
    return staged.data


def _adapted(plan: Plan, given: dict[str, Any], machine: Machine, own_model: bool) -> Plan:
    cfg = given.pop("cfg", None)
    given = (read_cfg(Path(cfg)) if cfg else {}) | check_args(given)
    args = {key: value for key, value in (plan.train | given).items() if key != "mode"}
    if args.get("resume") is True and "model" in given:
        args["resume"] = args["model"]
    if not args.get("data") or not (args.get("model") or own_model):
        raise InputError("The file names no model or no data.", "Add model=... and data=... after it.")
    if not own_model:
        args["model"] = models.resolve_model(str(args["model"]))
    job = build_job(None, {key: value for key, value in args.items() if key != "resume"})
    if (device := parse_device(args.get("device"))) or plan.settings:
        # Where NVML sees no GPU, torch may still (ROCm, Jetson), so Ultralytics is left to judge.
        unseen = gpu_indices(device) and not machine.gpus and plan.measured.cpu in {None, machine.cpu.name}
        args["device"] = device if unseen else choose_device(machine, device or (plan.settings or Settings()).devices)
    settings = _followed(plan.settings, args, given) if plan.settings else None
    ranks = int(os.environ.get("WORLD_SIZE", "1")) if "LOCAL_RANK" in os.environ else settings.ranks if settings else 1
    if ranks > 1 and (job.arg("batch") < 1 or job.arg("batch") % ranks):
        raise InputError(
            f"batch={job.arg('batch')} does not divide among {ranks} ranks.", f"Give a multiple of {ranks}."
        )
    named = gpu_indices(args.get("device") or ("0" if machine.gpus else "cpu"))
    if named and (local := int(os.environ.get("LOCAL_WORLD_SIZE", "0"))) > len(named):
        args["device"] = ",".join(map(str, range(local)))
    if os.environ.get("RANK", "0") == "0":
        for difference in drift.differences(plan.measured, job, machine, probe_software(), bool(args.get("resume"))):
            _say(difference)
    if settings and settings.staged:
        args["data"] = _staged(job, plan.stage_dir, machine)
    elif os.path.isabs(job.data or ""):  # a bare name such as coco8.yaml is Ultralytics' to find and fetch
        resolve(str(job.data), job.task, job.arg("split"))
    return dataclasses.replace(plan, train=args, settings=settings)


def train(file: str | Path, model: Any = None, *, stage_dir: str | Path | None = None, **args: Any) -> Any:
    """Train with a config or a plan, and return what `YOLO.train` returns.

    `model` is a name, a path or your own `YOLO` object, whose callbacks then run. `args` override the file's.
    """
    if isinstance(model, str | Path):
        args, model = args | {"model": str(model)}, None
    plan, machine = read_plan(Path(file).expanduser()), probe_machine()
    if stage_dir:
        plan = dataclasses.replace(plan, stage_dir=str(stage_dir))
    if model is not None and not args.get("resume"):
        args["model"] = str(model.ckpt_path or model.cfg)
    plan = _adapted(plan, args, machine, own_model=model is not None)

    from yolotune.training.run import Run, run_training

    return run_training(Run(plan, rank_cores(machine, plan.settings) if plan.settings else ()), model, _say)


def apply(file: str | Path, model: Any) -> None:
    """From now on, `model.train(...)` trains with this config or plan."""
    read_plan(Path(file).expanduser())
    model.train = functools.partial(train, file, model)

"""Trains with a config or a plan: `yolotune train`, and the same from Python."""

import contextlib
import functools
import itertools
import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from yolotune import knobs
from yolotune.advice import drift
from yolotune.dataset import layout as layouts
from yolotune.dataset.staging import readers
from yolotune.domain import objects
from yolotune.domain.errors import InputError
from yolotune.domain.job import Context, Job
from yolotune.domain.machine import Machine
from yolotune.domain.placement import rank_cores
from yolotune.domain.result import Plan
from yolotune.inputs import paths
from yolotune.inputs.arguments import job_of
from yolotune.inputs.resolve import Resolved, on_machine, resolve
from yolotune.inputs.saved import read_stored
from yolotune.prepare import staging_home
from yolotune.probe import probe_machine
from yolotune.probe.software import probe_software
from yolotune.report.staging import staging_progress, staging_summary
from yolotune.report.words import printable


def _say(message: str) -> None:
    if os.environ.get("RANK", "0") == "0":
        print(f"yolotune: {printable(message)}", file=sys.stderr, flush=True)


def _staged(job: Job, layout: layouts.Layout, home: str | None, machine: Machine, held: contextlib.ExitStack) -> str:
    """A copy that another run is reading stays as it is, and this run gets one of its own."""
    from yolotune.dataset.stage import stage
    from yolotune.dataset.staging.changes import OtherSource

    name = replace(job, data=paths.canonical("data", str(layout.data))).copy_name(str(layout.root))
    for number in itertools.count(1):
        out = staging_home(home) / (name if number == 1 else f"{name}-{number}")
        _say(f"Staging the dataset in {out}")
        try:
            with staging_progress() as progress:
                staged = stage(layout, job, out, machine.cpu.usable, progress=progress, hold=held)
            break
        except (readers.CopyInUse, OtherSource) as error:
            _say(error.cause)
    _say(staging_summary(staged, out))
    return staged.data


def _left_to_ultralytics(data: Path) -> bool:
    """A name such as coco8.yaml, a URL, an archive or a file with a `download:` entry, which it fetches or unpacks."""
    if data.is_file():
        return data.suffix.lower() not in {".yaml", ".yml"} or (
            not data.is_absolute() and b"download:" in data.read_bytes()
        )
    return not data.is_absolute()


def _data(plan: Plan, machine: Machine, held: contextlib.ExitStack) -> Any:
    """What to pass as `data=`. A staged copy cannot change until `held` is closed."""
    job = job_of(plan.train)
    staging = plan.settings and knobs.images(Context(machine, job), plan.settings).own_copy
    path = Path(str(job.data)).expanduser()
    held.enter_context(readers.reading([path]))
    try:
        layout = layouts.of_job(job)
    except InputError:
        if staging or not _left_to_ultralytics(path):
            raise
        return plan.train["data"]
    held.enter_context(readers.reading(layout.places))
    if warning := drift.copy_too_small(readers.shrunk_to(layout.places), job):
        _say(f"Warning: {warning}")
    return _staged(job, layout, plan.stage_dir, machine, held) if staging else str(layout.data)


def _report(resolved: Resolved, source: object, machine: Machine) -> None:
    plan, measured = resolved.plan, resolved.plan.measured
    spelt = {key: paths.canonical(key, plan.train[key]) for key in ("model", "data")}
    measured = replace(measured, **{key: paths.canonical(key, getattr(measured, key)) for key in spelt})
    job = replace(job_of(plan.train | spelt), trainer=plan.trainer)
    differences = drift.differences(measured, job, machine, probe_software(), bool(plan.train.get("resume")))
    for line in (*resolved.lines(source), *differences):
        _say(line)


def _with_inputs_found(resolved: Resolved, own_model: bool) -> Resolved:
    args = resolved.plan.train
    if not (args.get("data") and args.get("model")):
        raise InputError("The file names no model or no data.", "Add model=... and data=... after it.")
    found = paths.with_weights_found(args | {"model": None} if own_model else args)
    return replace(resolved, plan=replace(resolved.plan, train=found | {"model": found["model"] or args["model"]}))


def train(file: str | Path, model: Any = None, *, stage_dir: str | Path | None = None, **args: Any) -> Any:
    """Train with a config or a plan, and return what `YOLO.train` returns.

    `model` is a name, a path or your own `YOLO` object, whose callbacks then run. `args` override the file's.
    """
    if isinstance(model, str | Path):
        args, model = args | {"model": str(model)}, None
    elif model is not None:
        args["model"] = str(model.ckpt_path or model.cfg)
    file = Path(file).expanduser()
    stored, machine = read_stored(file, _say), probe_machine()
    asked = resolve(replace(stored, stage_dir=str(stage_dir) if stage_dir else stored.stage_dir), args)
    with contextlib.ExitStack() as held:
        if asked.plan.train.get("resume"):
            from yolotune.training import resume

            resolved, record = resume.continued(asked, resume.new_record(file, stored, asked), file)
        else:
            resolved, record = _with_inputs_found(asked, own_model=model is not None), None
        resolved = on_machine(resolved, machine, os.environ)
        _report(resolved, "the run" if record else file, machine)
        plan = replace(resolved.plan, train=resolved.plan.train | {"data": _data(resolved.plan, machine, held)})

        from yolotune.training import resume
        from yolotune.training.run import Run, run_training

        record = replace(
            record or resume.new_record(file, stored, resolved),
            settings=plan.settings,
            trainer=plan.trainer,
            stage_dir=plan.stage_dir and str(staging_home(plan.stage_dir)),
            unsaved=objects.unsaved(plan.train),
        )
        return run_training(Run(plan, rank_cores(machine, plan.settings) if plan.settings else (), record), model, _say)


def apply(file: str | Path, model: Any) -> None:
    """From now on, `model.train(...)` trains with this config or plan."""
    read_stored(file := Path(file).expanduser().absolute())
    model.train = functools.partial(train, file, model)

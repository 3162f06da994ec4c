"""Trains with a config or a plan: `yolotune train`, and the same from Python."""

import contextlib
import functools
import itertools
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from yolotune import knobs
from yolotune.advice import drift
from yolotune.api.start import downloads
from yolotune.api.start.prepare import staging_home, trainer_name
from yolotune.dataset import archives
from yolotune.dataset import layout as layouts
from yolotune.domain import objects
from yolotune.domain.errors import InputError
from yolotune.domain.job import Context, Job
from yolotune.domain.machine import Machine
from yolotune.domain.messages import say
from yolotune.domain.options import AUTO, level
from yolotune.domain.placement import rank_cores
from yolotune.domain.result import Plan
from yolotune.inputs import paths
from yolotune.inputs.arguments import job_of
from yolotune.inputs.resolve import Resolved, baseline_of, limited, on_machine, resolve
from yolotune.probe import probe_machine
from yolotune.probe.software import probe_software
from yolotune.report.staging import staging_progress, staging_summary
from yolotune.store import plans, run_record, staged_copies
from yolotune.store.plans import Source

if TYPE_CHECKING:
    from yolotune.training.run.keeping.finding import Found
    from yolotune.training.run.launcher import Run


def _staged(job: Job, layout: layouts.Layout, home: str | None, machine: Machine, held: contextlib.ExitStack) -> str:
    """Stage the dataset and return the copy's `data=`. A copy that another run is reading is never changed."""
    from yolotune.dataset.staging.changes import OtherSource
    from yolotune.dataset.staging.stage import stage

    name = replace(job, data=paths.canonical("data", str(layout.data))).copy_name(str(layout.root))
    for number in itertools.count(1):
        out = staging_home(home) / (name if number == 1 else f"{name}-{number}")
        say(f"Staging the dataset in {out}")
        try:
            with staging_progress() as progress:
                staged = stage(layout, job, out, machine.cpu.usable, progress=progress, hold=held)
            break
        except (staged_copies.CopyInUse, OtherSource) as error:
            say(error.cause)
    say(staging_summary(staged, out))
    return staged.data


def _is_fetched_by_ultralytics(data: Path) -> bool:
    """Return whether Ultralytics may download or unpack this dataset itself.

    That covers a name such as coco8.yaml, a URL, an archive, and a file with a `download:` entry.
    """
    if data.is_file():
        return data.suffix.lower() not in {".yaml", ".yml"} or (
            not data.is_absolute() and b"download:" in data.read_bytes()
        )
    return not data.is_absolute()


def _data(plan: Plan, machine: Machine, held: contextlib.ExitStack) -> tuple[Any, str | None]:
    """Return the value for `data=`, and that of its staged copy if the plan has one.

    Both are locked until `held` is closed, so that no other yolotune command changes or deletes them.
    """
    job = job_of(plan.train)
    staging = plan.settings and knobs.images(Context(machine, job), plan.settings).own_copy
    path = Path(str(job.data)).expanduser()
    if not staging and (archives.is_archive(path) or archives.is_ndjson(path)):
        return plan.train["data"], None
    held.enter_context(archives.kept_unpacked(path))
    downloads.dataset(job, download=False)
    held.enter_context(staged_copies.reading([path]))
    try:
        layout = layouts.of_job(job)
    except InputError:
        if staging or not _is_fetched_by_ultralytics(path):
            raise
        return plan.train["data"], None
    held.enter_context(staged_copies.reading(layout.places))
    if warning := drift.copy_too_small(staged_copies.shrunk_to(layout.places), job):
        say(f"Warning: {warning}")
    source = plan.train["data"] if layout.packed else str(layout.data)
    return source, _staged(job, layout, plan.stage_dir, machine, held) if staging else None


def _report(resolved: Resolved, source: object, machine: Machine) -> None:
    plan, measured = resolved.plan, resolved.plan.measured
    spelt = {key: paths.canonical(key, plan.train[key]) for key in ("model", "data")}
    measured = replace(measured, **{key: paths.canonical(key, getattr(measured, key)) for key in spelt})
    job = replace(job_of(plan.train | spelt), trainer=plan.trainer)
    differences = drift.differences(measured, job, machine, probe_software(), bool(plan.train.get("resume")))
    for line in (*resolved.lines(source), *differences):
        say(line)


def _with_inputs_found(resolved: Resolved, own_model: bool) -> Resolved:
    args = resolved.plan.train
    if not (args.get("data") and args.get("model")):
        raise InputError("The file names no model or no data.", "Add model=... and data=... after it.")
    found = paths.with_weights_found(args | {"model": None} if own_model else args)
    return replace(resolved, plan=replace(resolved.plan, train=found | {"model": found["model"] or args["model"]}))


def _going_on(run: "Run", machine: Machine) -> "Run | Found":
    from yolotune.api.start import going_on
    from yolotune.api.start.identity import identity_of
    from yolotune.training.run.keeping import finding

    assert run.record
    args = run.plan.train | {"task": job_of(run.plan.train).task}
    identity = identity_of(args, machine, run.plan.trainer)
    found = finding.earlier_run(args, replace(run.record, identity=identity), say)
    return found if found and going_on.is_left_alone(found, identity) else going_on.kept(run, args, identity, found)


@contextlib.contextmanager
def _prepared(
    source: Source | None, model: Any, trainer: Any, stage_dir: str | Path | None, args: dict[str, Any]
) -> Iterator["Run | Found"]:
    """Yield the `Run` for a config, plan or result. If `source` is None, `args` must resume a run.

    With `resume=auto`, yield the job's earlier run instead if that has finished.
    """
    allowed = level(args.pop("allow", None), "settings")
    stored, name = (Plan({}), "") if source is None else plans.stored(source, say)
    file, machine = Path(name) if name else None, probe_machine()
    stored = replace(stored, trainer=trainer_name(trainer) or stored.trainer)
    asked = resolve(replace(stored, stage_dir=str(stage_dir) if stage_dir else stored.stage_dir), args)
    if keeps_state := asked.plan.train.get("resume") == AUTO:
        asked = replace(asked, plan=replace(asked.plan, train=asked.plan.train | {"resume": False}))
    with contextlib.ExitStack() as held:
        if asked.plan.train.get("resume"):
            from yolotune.training.run import resume

            resolved, record = resume.continued(asked, run_record.record_for_train(file, stored, asked), file)
        else:
            resolved, record = _with_inputs_found(asked, own_model=model is not None), None
            resolved = limited(stored, resolved, allowed)
        resolved = on_machine(resolved, machine, os.environ)
        _report(resolved, "the run" if record else name, machine)
        data, copy = _data(resolved.plan, machine, held)
        plan = replace(resolved.plan, train=resolved.plan.train | {"data": data})

        from yolotune.training.run import resume
        from yolotune.training.run.launcher import Run

        record = replace(
            record or replace(run_record.record_for_train(file, stored, resolved), allow=allowed),
            settings=plan.settings,
            trainer=plan.trainer,
            stage_dir=plan.stage_dir and str(staging_home(plan.stage_dir)),
            unsaved=objects.unsaved(plan.train),
        )
        cores = rank_cores(machine, plan.settings) if plan.settings else ()
        run = Run(plan, cores, record, baseline=baseline_of(stored, resolved), copy=copy)
        yield _going_on(run, machine) if keeps_state else run


def train(
    file: Source,
    model: Any = None,
    *,
    stage_dir: str | Path | None = None,
    trainer: Any = None,
    allow: str | None = None,
    **args: Any,
) -> Any:
    """Train with a config, a plan or a sweep's result, and return what `YOLO.train` returns.

    `model` is a name, a path or your own `YOLO` object, whose callbacks then run. `trainer` is your own class, or
    `module:Class`. `allow` drops the file's settings that change training more than that level permits. `args`
    override the file's arguments.
    """
    if isinstance(model, str | Path):
        args, model = args | {"model": str(model)}, None
    elif model is not None:
        args["model"] = str(model.ckpt_path or model.cfg)
    return launch(file, model, trainer, stage_dir, args | {"allow": allow})


def launch(source: Source | None, model: Any, trainer: Any, stage_dir: str | Path | None, args: dict[str, Any]) -> Any:
    with _prepared(source, model, trainer, stage_dir, args) as run:
        from yolotune.training.run.keeping import results
        from yolotune.training.run.launcher import Run, load_model, run_training

        if not isinstance(run, Run):
            assert run.record and run.record.identity
            model = load_model(str(run.last), None) if model is None else model
            return results.given_again(model, run.folder, run.results, run.record.identity.data)
        return run_training(run, model, say, trainer if isinstance(trainer, type) else None)


def _tune(source: Source, model: Any, /, use_ray: bool = False, *args: Any, **options: Any) -> Any:
    from yolotune.training.compat import environment, tuner
    from yolotune.training.run import model_tune
    from yolotune.training.run.launcher import Run, without_interception

    given = tuner.training_arguments(options) | {"model": str(model.ckpt_path or model.cfg), "resume": False}
    with _prepared(source, model, None, None, given) as run, without_interception():
        assert isinstance(run, Run)
        job = {
            key: value for key, value in environment.accepted(run.plan.train).items() if key not in {"model", "resume"}
        }
        if use_ray:
            say("Ray starts its own processes, so only the plan's Ultralytics arguments apply.")
        changes = replace(run, plan=replace(run.plan, train={}), record=None)
        with model_tune.trainings_under(changes, options.get("space") or ()):
            return type(model).tune(model, use_ray, *args, **options | job)


def apply(file: Source, model: Any) -> None:
    """Make later calls of `model.train(...)` and `model.tune(...)` use this config, plan or result."""
    if model is None or isinstance(model, str | Path):
        raise InputError(f"{model!r} is not a YOLO object.", "Call it as yolotune.apply(plan, model).")
    file = Path(file).expanduser().absolute() if isinstance(file, str | Path) else file
    plans.stored(file, lambda message: None)
    model.train = functools.partial(_train_as_method, file, model)
    model.tune = functools.partial(_tune, file, model)


def _train_as_method(source: Source, model: Any, /, trainer: Any = None, **args: Any) -> Any:
    args.pop("model", None)  # as in Ultralytics, the object is trained and `model=` is ignored
    return train(source, model, trainer=trainer, **args)

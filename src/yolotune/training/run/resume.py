"""Finds the run that `resume` refers to, and the arguments to continue it with."""

import contextlib
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from yolotune.domain import records
from yolotune.domain.errors import InputError
from yolotune.domain.job import DEFAULTS
from yolotune.domain.result import Plan
from yolotune.inputs import installed
from yolotune.inputs.arguments import job_of
from yolotune.inputs.paths import OUTPUTS, WEIGHTS, canonical
from yolotune.inputs.resolve import Resolved, resolve
from yolotune.inputs.yaml_file import read_mapping
from yolotune.knobs import ARGUMENTS, IMAGE_KNOBS
from yolotune.store.run_record import RunRecord, anchored, comparable, fingerprint, read_record
from yolotune.training.compat import runs as compat
from yolotune.training.run.run_folder import ADJUSTABLE

_WITH_A_PATH = ("data", "imgsz", "distill_model")  # these may change too, if the checkpoint is given by path
_SET_BY_THE_TRAINER = ("optimizer", "lr0", "warmup_bias_lr", "exist_ok", "task")
_LISTED = 10


@dataclass(frozen=True)
class EarlierRun:
    checkpoint: Path
    args: dict[str, Any]
    """The run's arguments: from its `args.yaml`, or from the checkpoint after `loaded()`."""
    record: RunRecord | None
    finished: bool = False

    @classmethod
    def beside(cls, checkpoint: Path) -> "EarlierRun":
        args, folder = {}, checkpoint.parent.parent
        with contextlib.suppress(InputError):
            args = read_mapping(folder / "args.yaml")
        return cls(checkpoint, args, read_record(folder) if checkpoint.parent.name == "weights" else None)

    def loaded(self) -> "EarlierRun":
        """Return this run as its checkpoint describes it.

        The files beside it may be from another job in the same folder.
        """
        args, finished = compat.checkpoint_state(self.checkpoint)
        current = self.record and self.record.trained_as == fingerprint(args, self.record.keys)
        return EarlierRun(self.checkpoint, args, self.record if current else None, finished)

    def has(self, key: str, value: Any) -> bool:
        if self.record and key in self.record.args and (key != "name" or self.record.args[key] == value):
            return bool(canonical(key, self.record.args[key]) == value)
        if key == "name":  # Ultralytics numbers a name that is taken
            return bool(re.fullmatch(rf"{re.escape(Path(str(value)).name)}-?\d*", self.checkpoint.parents[1].name))
        if key in OUTPUTS or (key == "model" and self.args.get("resume") and not self.record):
            return True  # output keys chose where we searched, and resuming overwrites `model`
        if key == "imgsz":  # it is rounded up to the model's stride
            return isinstance(size := self.args.get(key), int) and abs(size - value) < 32
        return bool(records.plain(canonical(key, self.args.get(key, installed.default_args().get(key)))) == value)

    def __str__(self) -> str:
        args = self.record.args if self.record else self.args
        facts = " ".join(f"{key}={args[key]}" for key in ("data", "imgsz", "epochs") if key in args)
        origin = f", from {self.record.file}" if self.record and self.record.file else ""
        return f"resume={self.checkpoint}  ({facts}{origin})"


def _started_by(run: EarlierRun, wanted: RunRecord, copy_name: str) -> bool:
    if record := run.record:
        same_plan = (
            not wanted.plan or record.plan == wanted.plan or (record.file, record.job) == (wanted.file, wanted.job)
        )
        return same_plan and all(run.has(key, value) for key, value in wanted.given.items() if key not in ADJUSTABLE)
    # Plain Ultralytics, or an earlier yolotune, started it: only its arguments can tell.
    unsure = {*ADJUSTABLE, *ARGUMENTS, *_SET_BY_THE_TRAINER * bool(run.args.get("save_dir"))}
    unsure |= {"data"} if copy_name in str(run.args.get("data")) else set()
    return all(run.has(key, value) for key, value in wanted.args.items() if key not in unsure)


def files_of_runs(args: dict[str, Any], name: str) -> Iterator[Path]:
    """Yield the file of this name in each run that lies where these arguments would put one."""
    if args.get("save_dir"):
        yield from Path(args["save_dir"]).glob(name)
    root = compat.runs_folder(args.get("project"), args.get("task", "detect"))
    for depth in (1, 2, 3):  # a project or a name may hold slashes
        yield from root.glob("*/" * depth + name)


def _cannot_tell(cause: str, runs: list[EarlierRun]) -> InputError:
    newest = sorted(runs, key=lambda run: -run.checkpoint.stat().st_mtime)
    lines = [cause, *(f"  {run}" for run in newest[:_LISTED])]
    lines += [f"  and {len(runs) - _LISTED} older ones"] * (len(runs) > _LISTED)
    return InputError("\n".join(lines), "Name the one that you mean, as resume=path/to/last.pt.")


def _search(wanted: RunRecord, file: Path | None) -> EarlierRun:
    starter = file or "this command"
    runs = [
        EarlierRun.beside(path)
        for path in sorted({path.resolve() for path in files_of_runs(wanted.args, "weights/last.pt")})
    ]
    copy_name = job_of(wanted.args).copy_name("")
    own = [run.loaded() for run in runs if _started_by(run, wanted, copy_name)]
    own = [run for run in own if _started_by(run, wanted, copy_name)]
    if not (unfinished := [run for run in own if not run.finished]):
        if own:
            raise InputError(
                f"The run that {starter} started, {own[-1].checkpoint.parents[1]}, has finished.",
                "Drop resume to start another.",
            )
        if runs:
            raise _cannot_tell(f"None of the runs that were found was started by {starter} with these arguments:", runs)
        raise InputError("There is no checkpoint to resume from.", "Give resume=path/to/last.pt.")
    closer: tuple[Callable[[RunRecord], bool], ...] = (
        lambda record: record.file == wanted.file,
        lambda record: record.given == wanted.given,
    )
    for test in closer:
        if any(run.record and test(run.record) for run in unfinished):
            unfinished = [run for run in unfinished if not run.record or test(run.record)]
    if len(unfinished) > 1:
        raise _cannot_tell(f"Any of these unfinished runs may have been started by {starter}:", unfinished)
    return unfinished[0]


def _named(args: dict[str, Any], given: dict[str, Any]) -> EarlierRun | None:
    """Return the run named by `resume=PATH` or by Ultralytics' form, `model=PATH resume=True`, if any."""
    if isinstance(args["resume"], str):
        if not (path := Path(args["resume"]).expanduser()).is_file():
            raise InputError(f"There is no checkpoint to resume from at {path}.", "Give resume=path/to/last.pt.")
        run = EarlierRun.beside(path.absolute()).loaded()
        if run.finished:
            raise InputError(f"{path} is of a run that has finished.", f"To train it further, give model={path}.")
        return run
    path = Path(str(given.get("model", ""))).expanduser()
    if path.suffix == ".pt" and path.is_file() and not (run := EarlierRun.beside(path.absolute()).loaded()).finished:
        return run
    return None


def _plan_of_run(run: EarlierRun, plan: Plan) -> Plan:
    """Return a plan with the run's arguments and recorded settings.

    Without a record, keep the plan's settings, at the run's batch size.
    """
    defaults, record = installed.default_args(), run.record
    not_carried = {*OUTPUTS, *WEIGHTS, "mode", "cfg", "resume", "exist_ok"}
    args = {
        key: value
        for key, value in run.args.items()
        if key in defaults.keys() - not_carried and (key in {*DEFAULTS, "task"} or value != defaults[key])
    }
    args["model"] = str(run.args.get("model"))
    if record:
        args |= {key: record.args[key] for key in ("model", *ADJUSTABLE) if key in record.args}
        args |= {"data": record.data or args.get("data")}
        args |= {"batch": run.args["batch"]}  # as AutoBatch chose it, or as running out of memory halved it
        plan = replace(plan, settings=record.settings, trainer=record.trainer)
        plan = replace(plan, stage_dir=plan.stage_dir or record.stage_dir)
        if "augmentations" in record.unsaved:
            args.pop("augmentations")
    elif plan.settings:
        # Its data is the staged copy already, if it had one.
        plan = replace(plan, settings=plan.settings.but(**{knob.name: knob.default for knob in IMAGE_KNOBS}))
    if plan.settings:
        kept = {
            "batch",
            *["cache"] * (not record),
            *(key for key, argument in ARGUMENTS.items() if not argument.always),
        }
        args = {key: value for key, value in args.items() if key not in ARGUMENTS.keys() - kept}
    return replace(plan, train=args)


def _folder(run: EarlierRun) -> Path:
    """Return the folder to continue in: the run's own, or a new one if that would overwrite a later checkpoint."""
    if run.checkpoint.parent.name != "weights":
        return compat.unused_folder(run.args.get("save_dir") or "runs/train")
    with contextlib.suppress(InputError):  # a `last.pt` that was cut short is no loss
        if run.checkpoint.name != "last.pt" and EarlierRun.beside(run.checkpoint.with_name("last.pt")).loaded():
            return compat.unused_folder(str(run.checkpoint.parents[1]))
    return run.checkpoint.parents[1]


def continued(resolved: Resolved, wanted: RunRecord, file: Path | None) -> tuple[Resolved, RunRecord]:
    """Return the resolved job that resumes a run, and the record that the run keeps."""
    given = {key: value for key, value in resolved.given.items() if key != "resume"}
    named = _named(resolved.plan.train, given)
    run = named or _search(wanted, file)
    allowed = (*ADJUSTABLE, *_WITH_A_PATH * bool(named))
    going_on = resolve(_plan_of_run(run, resolved.plan), {key: given[key] for key in given if key in allowed})
    folder = Path(given.get("save_dir") or _folder(run))
    remarks = [*resolved.remarks, f"Resuming {run.checkpoint} in {folder}, with that run's own arguments."]
    ignored = [
        f"{key}={value}"
        for key, value in wanted.given.items()
        if key not in {*allowed, *OUTPUTS, *WEIGHTS, "exist_ok"} and not run.has(key, value)
    ]
    remarks += [f"A resumed run cannot change these, so they are ignored: {', '.join(ignored)}."] * bool(ignored)
    args = going_on.plan.train | {"resume": str(run.checkpoint), "save_dir": str(folder)}
    record = run.record or (RunRecord("", "", "", {}, {}) if named else replace(wanted, given={}, args={}))
    changed = {k: v for k, v in going_on.plan.train.items() if k in {*allowed, "data"} or k not in record.args}
    return (
        replace(going_on, plan=replace(going_on.plan, train=args), remarks=(*remarks, *going_on.remarks)),
        replace(record, args=record.args | comparable(changed), data=anchored(args["data"])),
    )

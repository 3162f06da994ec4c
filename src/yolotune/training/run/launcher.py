"""Runs real training under a plan. The calling process is rank 0, so it keeps its callbacks and its output."""

import contextlib
import functools
import os
import tempfile
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from yolotune.domain import records
from yolotune.domain.errors import WITHOUT, InputError, YolotuneError
from yolotune.domain.job import PackedUserCode
from yolotune.domain.result import Plan
from yolotune.domain.settings import Settings
from yolotune.knobs import added_processes
from yolotune.knobs.accelerations import CHECKPOINT
from yolotune.store.run_record import RunRecord
from yolotune.training.appliers.loader import FromCopy
from yolotune.training.apply import Applied
from yolotune.training.compat import environment, gpus, models
from yolotune.training.ranks import Group, leave
from yolotune.training.run import other_ranks
from yolotune.training.run.keeping.keeper import Keeper, Keeping
from yolotune.training.run.leak_warning import LeakWarning
from yolotune.training.run.pace_warning import PaceWarning
from yolotune.training.run.run_folder import KeepResumeArguments, LockDataset, RunRecorder
from yolotune.training.run.time_spent import TimeKeeper
from yolotune.training.run.unsaved_progress import UnsavedProgress
from yolotune.training.step_clock import StepClock
from yolotune.training.trainer import CaptureFailed
from yolotune.training.usercode import carry, data, patches, processes

_ours = threading.local()


@dataclass(frozen=True)
class Run:
    plan: Plan
    cores: tuple[tuple[int, ...], ...] = ()
    record: RunRecord | None = None
    args_are_final: bool = False
    """True if the plan's arguments come from a script, and must reach Ultralytics unchanged."""
    carried: PackedUserCode | None = None
    """The user's code, packed for the other ranks."""
    baseline: Settings | None = None
    """The settings that plain Ultralytics would have used."""
    copy: str | None = None
    """The staged copy to read the training images from, if any."""
    keeping: Keeping | None = None


@dataclass(frozen=True)
class Trainable:
    model: Any
    trainer: Any
    train: Callable[..., Any]
    own_code: bool
    started: Callable[[Path], None] | None = None
    """A function that is called with the run's folder, once that is known."""


def is_training() -> bool:
    return bool(getattr(_ours, "now", False))


@contextlib.contextmanager
def without_interception() -> Iterator[None]:
    """Keep calls of `model.train` inside the block from being intercepted: they have their settings already."""
    before, _ours.now = is_training(), True
    try:
        yield
    finally:
        _ours.now = before


def _without_disabled(settings: Settings | None) -> Settings | None:
    names = {name.strip() for name in os.environ.get(WITHOUT, "").split(",")}
    return settings and settings.but(accelerations=tuple(name for name in settings.accelerations if name not in names))


@contextlib.contextmanager
def _leaving(group: Group | None, end_the_others: Callable[[], None]) -> Iterator[None]:
    try:
        yield
    except BaseException:
        end_the_others()
        if group:
            leave(wait=False)
        raise
    if group:
        leave()


def train_this_rank(
    run: Run,
    trainable: Trainable,
    group: Group | None,
    say: Callable[[str], None],
    end_the_others: Callable[[], None] = lambda: None,
) -> Any:
    plan, model, trainer = run.plan, trainable.model, trainable.trainer
    args = dict(plan.train) if run.args_are_final else environment.accepted(plan.train)
    cores = run.cores[(group.local_rank if group else 0) % len(run.cores)] if run.cores else ()
    settings, also = _without_disabled(plan.settings), [CHECKPOINT] * bool(run.keeping)  # the state is written with it
    own_code, baseline = trainable.own_code, run.baseline if trainable.own_code else None
    applied = Applied(settings, group, cores, check=True, say=say, own_code=own_code, also=also, baseline=baseline)
    unsaved = UnsavedProgress(same_command=bool(run.keeping))
    with without_interception(), applied.process(), contextlib.ExitStack() as held:
        if group and group.rank:  # or it might take the run folder's name before rank 0 does
            args["project"] = held.enter_context(tempfile.TemporaryDirectory(prefix="yolotune-rank-"))
        if not run.args_are_final:
            args = {key: value for key, value in args.items() if key not in {"model", "task"}}
        if args.get("resume") and (run.keeping or not run.args_are_final):
            model.ckpt_path = args["resume"]  # older releases resume from that, whatever `resume` names
        if not group and "," in str(args.get("device")).strip("[](), "):
            # Several GPUs without a plan go to Ultralytics' own launcher, which cannot take a class made here.
            if not run.args_are_final:
                args["device"] = gpus.as_on_the_host(args["device"])
            if run.keeping:
                say("Ultralytics starts these ranks, so after a stop they go on by its resume, which is not exact.")
                args |= (
                    {"resume": str(run.keeping.folder / "weights" / "last.pt")} if run.keeping.from_its_state else {}
                )
        else:
            if args.get("device") is not None and (group or not run.args_are_final):
                args["device"] = held.enter_context(gpus.claimed(str(args["device"])))
            pace, times = PaceWarning(plan.measured, say, group.size if group else 1), TimeKeeper()
            hooks = [KeepResumeArguments(dict(args)), LockDataset(held), FromCopy(lambda: run.copy), unsaved, pace]
            if run.keeping:
                hooks += Keeper(run.keeping, group.rank if group else 0, applied.guard, say).hooks
            if not (group and group.rank):
                hooks.insert(0, RunRecorder(run.record, held, applied.guard.turned_off, trainable.started, times.spent))
            trainer = applied.trainer(
                trainer, *hooks, LeakWarning(say), times, StepClock(pace.saw, times.saw), on_fault=say
            )
        try:
            with _leaving(group, end_the_others):
                return trainable.train(trainer=trainer, **args)
        except Exception as error:
            if failure := CaptureFailed.behind(error):
                raise unsaved.error(failure) from error
            raise


def load_model(name: str, task: str | None) -> Any:
    try:
        return carry.model_for(name, task)
    except Exception as error:
        raise YolotuneError(f"Cannot load {name}: {error}", "Give model= a file that is on this machine.") from None


def _for_other_ranks(run: Run, trainable: Trainable, warn: Callable[[str], None]) -> Run:
    """Pack the user's code for the other ranks, with its callbacks: plain Ultralytics runs them on every rank."""
    settings = run.plan.settings
    assert settings
    try:
        carried = carry.pack(trainable.model, trainable.trainer, callbacks=True)
    except InputError as error:
        alone = settings.but(ranks=1) if settings.kind == "cpu" else None
        warn(f"{error.cause} {'One process trains.' if alone else 'Ultralytics starts the ranks, without the plan.'}")
        return replace(run, plan=replace(run.plan, settings=alone), cores=())
    return replace(run, carried=carried)


def _without_refused_processes(run: Run, trainable: Trainable, warn: Callable[[str], None]) -> Run:
    settings, baseline = run.plan.settings, run.baseline
    if not (settings and baseline and added_processes.would_differ(settings, baseline)):
        return run
    refused = processes.refusals(trainable.model, trainable.trainer)
    if run.copy and data.reads_its_own_way(trainable.trainer, patches.find()):
        run, refused = replace(run, copy=None), refused | {"staged": "your code reads the dataset in its own way"}
    settings, lines = added_processes.without_refused(settings, baseline, refused)
    for line in lines:
        warn(line)
    args = run.plan.train | {"workers": settings.workers} if "workers" in run.plan.train else run.plan.train
    return replace(run, plan=Plan(args, settings, run.plan.trainer)) if lines else run


def _with_changes_noted(run: Run) -> Run:
    """Record how the settings differ from the baseline. A resumed run keeps the changes that its record has."""
    settings, baseline = _without_disabled(run.plan.settings), run.baseline
    if not (run.record and settings and baseline):
        return run
    changed = {
        name: {"from": baseline.get(name), "to": value} for name, value in settings.differences(baseline).items()
    }
    changed = run.record.changed if run.plan.train.get("resume") and run.record.changed else changed
    return replace(run, record=replace(run.record, settings=settings, changed=records.plain(changed)))


def run_training(
    run: Run,
    model: Any,
    warn: Callable[[str], None],
    trainer: Any = None,
    train: Callable[..., Any] | None = None,
    started: Callable[[Path], None] | None = None,
) -> Any:
    """Train under the run's plan. Every real training starts here.

    `trainer` is the user's own class, if any. `train` is called in place of the model's `train` method.
    """
    plan, args = run.plan, dict(run.plan.train)
    if not run.args_are_final:
        environment.check_accepted(args)
        if args.get("resume"):
            args["model"] = args["resume"]
    own_code, trainer = model is not None or bool(trainer), trainer or carry.trainer_class(plan.trainer)
    model = load_model(args["model"], args.get("task")) if model is None else model
    train = train or functools.partial(type(model).train, model)
    trainable = Trainable(model, trainer or models.stock_trainer(model), train, own_code, started)
    run = _with_changes_noted(_without_refused_processes(replace(run, plan=replace(plan, train=args)), trainable, warn))
    if (
        run.keeping
        and run.keeping.from_its_state
        and (own := processes.with_state_of_its_own(model, trainable.trainer))
    ):
        warn(f"Whatever your own code remembers starts anew, as yolotune cannot keep it: {', '.join(own)}.")
    if group := Group.from_torchrun():
        return train_this_rank(run, trainable, group, warn)
    if own_code and plan.settings and plan.settings.ranks > 1:
        run = _for_other_ranks(run, trainable, warn)
    if not run.plan.settings or run.plan.settings.ranks == 1:
        return train_this_rank(run, trainable, None, warn)
    with other_ranks.started(run, run.plan.settings.ranks, warn) as (group, end_the_others):
        return train_this_rank(run, trainable, group, warn, end_the_others)

"""Carries out one call of `model.train(...)` or `model.tune(...)`."""

import inspect
import os
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from yolotune import knobs, storage
from yolotune.domain import objects
from yolotune.domain.errors import YolotuneError
from yolotune.domain.placement import rank_cores
from yolotune.domain.result import Plan, RunRecord
from yolotune.inputs.resolve import followed
from yolotune.launch import say
from yolotune.script import job as jobs
from yolotune.script.choose import Choice, choose
from yolotune.script.job import Call
from yolotune.script.wishes import Wishes
from yolotune.search.space import baseline_settings
from yolotune.training import resume, tuning
from yolotune.training.compat import environment, tuner
from yolotune.training.ranks import Group
from yolotune.training.run import Run, is_training, run_training


def _why_left_alone(call: Call, wishes: Wishes) -> str | None:
    if call.trainer is not None and not isinstance(call.trainer, type):
        return "trainer= is not a class."
    if isinstance(call.args.get("data"), list | tuple):
        return "data= names several datasets."
    if Group.from_torchrun() and wishes.plan is None:
        return "under torchrun every rank runs the script, so none can tune it. Give it a plan."
    return None


def _run(choice: Choice, resuming: bool = False) -> Run:
    """Its `plan.train` has only the arguments that change. A resumed run's checkpoint needs all of them again."""
    context, settings = choice.context, choice.settings
    baseline = baseline_settings(context)
    wanted, written = (knobs.knob_args(each, context.job) for each in (settings, baseline))
    args = {key: value for key, value in wanted.items() if value != written.get(key) or (resuming and key != "device")}
    if settings.ranks > 1 and settings.kind == "cuda":
        args["device"] = settings.devices
    plan = Plan(environment.accepted(args), None if settings == baseline else settings, measured=choice.measured)
    return Run(plan, rank_cores(context.machine, settings), as_called=True)


def _checkpoint(call: Call) -> str | None:
    """The one that the call resumes from."""
    named = call.args.get("resume")
    file = named if isinstance(named, str | Path) else call.model.ckpt_path if named else None
    return str(file) if file else None


def _continued(call: Call, checkpoint: str) -> tuple[Choice, RunRecord] | None:
    """A run keeps the settings that it started with, but for those whose arguments the script has changed since."""
    try:
        record = resume.Earlier.beside(Path(checkpoint).absolute()).loaded().record
        context = jobs.without_its_data(call)
    except YolotuneError:
        return None
    if not (record and record.settings):
        return None
    moved = {key: value for key, value in context.job.args.items() if storage.plain(value) != record.given.get(key)}
    settings = followed(record.settings, {key: moved[key] for key in moved.keys() & call.args.keys()})
    if settings.kind != baseline_settings(context).kind or settings.batch % settings.ranks:
        return None
    return Choice(context, settings), record


def _record(call: Call, run: Run) -> RunRecord:
    given = {key: storage.plain(value) for key, value in call.args.items()}
    script, data = getattr(sys.modules["__main__"], "__file__", ""), given.get("data")
    return RunRecord(
        file=script and os.path.realpath(script),
        plan="",
        job="",
        given=given,
        args=given | run.plan.train,
        data=resume.anchored(data),
        settings=run.plan.settings,
        unsaved=objects.unsaved(call.args),
    )


def train(plain: Callable[..., Any], model: Any, trainer: Any, args: dict[str, Any], wishes: Wishes) -> Any:
    """`plain` is Ultralytics' own method, bound to the model."""
    call = Call(model, trainer, args)
    if is_training():  # this is our own call, or one from a callback
        return plain(trainer=trainer, **args)
    if reason := _why_left_alone(call, wishes):
        say(f"Training as written: {reason}")
        return plain(trainer=trainer, **args)
    if checkpoint := _checkpoint(call):
        if not (continued := _continued(call, checkpoint)):
            say("Training as written: a resumed run keeps its settings, and yolotune did not choose this one's.")
            return plain(trainer=trainer, **args)
        say(f"Resuming with the settings that the run started with: {continued[0].settings}")
        run = replace(_run(continued[0], resuming=True), record=continued[1])
    elif choice := choose(call, wishes, say):
        run = replace(run := _run(choice), record=_record(call, run))
    else:
        return plain(trainer=trainer, **args)
    return run_training(replace(run, plan=replace(run.plan, train=args | run.plan.train)), model, say, trainer, plain)


def tune(plain: Callable[..., Any], model: Any, args: tuple[Any, ...], options: dict[str, Any], wishes: Wishes) -> Any:
    given = inspect.signature(plain).bind(*args, **options)
    given.apply_defaults()
    options_by_name = given.arguments
    call = Call(model, None, tuner.trial_arguments(options) | {"resume": False})
    if is_training():
        return plain(*args, **options)
    if reason := "Ray starts its own processes." if options_by_name.get("use_ray") else _why_left_alone(call, wishes):
        say(f"Training as written: {reason}")
        return plain(*args, **options)
    if not (choice := choose(call, wishes, say, options_by_name["iterations"])):
        return plain(*args, **options)
    with tuning.trials_under(_run(choice), options.get("space") or ()):
        return plain(*args, **options)

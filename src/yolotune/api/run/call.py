"""Runs one intercepted call of `model.train(...)` or `model.tune(...)`."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from yolotune import knobs
from yolotune.api.run import job as jobs
from yolotune.api.run.choose import Choice, as_before, choose
from yolotune.api.run.job import Call
from yolotune.api.run.run_options import RunOptions
from yolotune.api.start import going_on
from yolotune.api.start.identity import command_line, identity_of
from yolotune.domain.errors import OUT_OF_MEMORY, CaptureError, YolotuneError
from yolotune.domain.messages import say
from yolotune.domain.options import AUTO
from yolotune.domain.placement import rank_cores
from yolotune.domain.result import Plan
from yolotune.inputs.resolve import with_arguments
from yolotune.report import changes
from yolotune.store import plans, run_record, writing
from yolotune.training.compat import environment, tuner
from yolotune.training.ranks import Group
from yolotune.training.run import model_tune, resume
from yolotune.training.run.keeping import finding, results
from yolotune.training.run.launcher import Run, is_training, run_training, without_interception
from yolotune.tuning.search.space import baseline_settings


def _why_left_alone(call: Call, options: RunOptions) -> str | None:
    if call.trainer is not None and not isinstance(call.trainer, type):
        return "trainer= is not a class."
    if isinstance(call.args.get("data"), list | tuple):
        return "data= names several datasets."
    if Group.from_torchrun() and options.plan is None:
        return "under torchrun every rank runs the script, so none can tune it. Give it a plan."
    return None


def _run(choice: Choice, keeps_state: bool = False) -> Run:
    """Build the `Run` for a choice. Its `plan.train` holds only the arguments that change."""
    context, settings = choice.context, choice.settings
    baseline = baseline_settings(context)
    wanted, written = (knobs.knob_args(each, context.job) for each in (settings, baseline))
    args = {key: value for key, value in wanted.items() if value != written.get(key)}
    if settings.ranks > 1 and settings.kind == "cuda":
        args["device"] = settings.devices
    is_plain = settings == baseline and not (keeps_state and settings.ranks > 1)  # only our own ranks can keep it
    plan = Plan(environment.accepted(args), None if is_plain else settings, measured=choice.measured)
    return Run(plan, rank_cores(context.machine, settings), args_are_final=True, baseline=baseline)


def _checkpoint(call: Call) -> str | None:
    """Return the checkpoint to resume from, or None. With `resume=True` on a finished run, Ultralytics starts anew."""
    named, loaded = jobs.merged_arguments(call).get("resume"), call.model.ckpt or {}
    if isinstance(named, str | Path):
        return str(named)
    unfinished = loaded.get("epoch", -1) >= 0 and loaded.get("optimizer") is not None
    return str(call.model.ckpt_path) if named and unfinished else None


def _continued(call: Call, checkpoint: str) -> Run:
    """Build the `Run` that resumes a checkpoint. It keeps its last settings, except those the script has changed."""
    earlier, context = (
        resume.EarlierRun.beside(Path(checkpoint).absolute()).loaded(),
        jobs.context_without_dataset(call),
    )
    if (record := earlier.record) and record.settings:
        now = run_record.comparable(call.args)
        moved = {key: call.args[key] for key in now if now[key] != record.given.get(key)}
        ours = {key: value for key, value in record.args.items() if value != record.given.get(key)}
        # Take the arguments that yolotune changed from the checkpoint, because the batch may have been halved since.
        # Ultralytics handles the other arguments as usual.
        kept = {
            key: earlier.args[key] for key in ours.keys() & earlier.args.keys() & knobs.ARGUMENTS.keys() - {"device"}
        }
        last = with_arguments(record.settings, {"batch": (call.args | kept).get("batch", earlier.args["batch"])})
        settings, baseline = with_arguments(last, moved), baseline_settings(context)
        if settings.kind == baseline.kind and not settings.batch % settings.ranks:
            say(f"Resuming with the settings that the run had: {settings}")
            args = {key: value for key, value in kept.items() if key not in moved}
            args |= {"device": settings.devices} if settings.ranks > 1 and settings.kind == "cuda" else {}
            cores = rank_cores(context.machine, settings)
            return Run(
                Plan(environment.accepted(args), settings), cores, record, args_are_final=True, baseline=baseline
            )
    say("Training as written: a resumed run keeps its settings, and yolotune did not choose this one's.")
    return Run(Plan({}), record=record, args_are_final=True)


class _StoredPlan:
    """Keeps a call's plan in its run's folder, where it outlasts yolotune's cache, and true to how the run went."""

    def __init__(self, choice: Choice, options: RunOptions) -> None:
        self._choice, self._options = choice, options
        self._file: Path | None = None

    def write(self, folder: Path) -> None:
        self._file = folder.absolute() / "yolotune.plan.yaml"
        if self._choice.plan_text:
            with contextlib.suppress(YolotuneError):
                writing.write_atomically(self._file, self._choice.plan_text)
                say(f"To pin this plan: {self._options.how_to_reuse(self._file)}")

    def _leave_out(self, *names: str) -> None:
        """Take these accelerations out of the stored plan, and those that the run had no memory for."""
        with contextlib.suppress(YolotuneError):
            record = run_record.read_record(self._file.parent) if self._file else None
            reasons = record.turned_off if record else {}
            if lost := [*names, *(name for name, reason in reasons.items() if reason == OUT_OF_MEMORY)]:
                if self._choice.cache:
                    self._choice.cache.leave_out(lost)
                if self._file and self._choice.plan_text:
                    writing.write_atomically(self._file, plans.text_without(self._choice.plan_text, lost))

    @contextlib.contextmanager
    def kept_true(self) -> Iterator[None]:
        """Correct the plan after the training in the block, however that ends."""
        failed = []
        try:
            yield
        except CaptureError:
            failed = ["graph"]
            raise
        finally:
            self._leave_out(*failed)


def _planned(call: Call, options: RunOptions) -> tuple[Run, _StoredPlan | None]:
    if checkpoint := _checkpoint(call):
        return _continued(call, checkpoint), None
    choice = choose(call, options, say)
    return _recorded(call, _run(choice), options), _StoredPlan(choice, options)


def _recorded(call: Call, run: Run, options: RunOptions) -> Run:
    model = str(call.model.ckpt_path or call.model.cfg)
    return replace(run, record=run_record.record_for_script(model, call.args, run.plan, options.trainer, options.allow))


def _train_or_go_on(plain: Callable[..., Any], call: Call, options: RunOptions) -> Any:
    """Start the job, or go on with its run, or return its results. It never falls back to starting anew."""
    args = jobs.arguments(call) | {"model": call.model.overrides["model"], "task": call.model.task}
    context, script = jobs.context_without_dataset(call), command_line(args) if options.is_a_script else ()
    identity = identity_of(args, context.machine, options.trainer, *script)
    job, repeat = identity.key, options.completed[identity.key]
    identity = replace(identity, key=f"{job}-{repeat + 1}" if repeat else job)
    wanted = _recorded(call, Run(Plan({})), options).record
    assert wanted
    found = finding.earlier_run(args, replace(wanted, identity=identity), say)
    earlier = found.record if found and found.stands != "at its start" else None
    choice = as_before(call, context, options, earlier, identity.hardware) if earlier else None
    if found and going_on.is_left_alone(found, identity):
        outcome = results.given_again(call.model, found.folder, found.results, args.get("data"))
    else:
        stored = _StoredPlan(choice := choice or choose(call, options, say), options)
        run = going_on.kept(_recorded(call, _run(choice, keeps_state=True), options), args, identity, found)
        run = replace(run, plan=replace(run.plan, train=call.args | run.plan.train))
        with stored.kept_true():
            outcome = run_training(run, call.model, say, call.trainer, plain, stored.write)
    options.completed[job] += 1
    return outcome


def train(plain: Callable[..., Any], model: Any, trainer: Any, args: dict[str, Any], options: RunOptions) -> Any:
    """Run `model.train(...)` with the chosen settings. `plain` is Ultralytics' original method, bound to the model."""
    if args.get("resume") == AUTO:
        args, options = {key: args[key] for key in args if key != "resume"}, replace(options, resume=True)
    call = Call(model, trainer, args)
    if is_training():  # this is our own call, or one from a callback
        return plain(trainer=trainer, **args)
    if reason := _why_left_alone(call, options):
        say(f"Training as written{', and from its start' * options.resume}: {reason}")
        return plain(trainer=trainer, **args)
    if options.resume and not _checkpoint(call):
        return _train_or_go_on(plain, call, options)
    try:
        run, stored = _planned(call, options)
    except Exception as error:  # if the call itself is wrong, Ultralytics will raise its own error
        say(f"Training as written: {changes.reason(error)}")
        run, stored = Run(Plan({}), args_are_final=True), None
    run, begun = replace(run, plan=replace(run.plan, train=args | run.plan.train)), []

    def begin(**kwargs: Any) -> Any:
        begun.append(True)
        return plain(**kwargs)

    try:
        with stored.kept_true() if stored else contextlib.nullcontext():
            return run_training(run, model, say, trainer, begin, stored.write if stored else None)
    except Exception as error:
        if begun or isinstance(error, YolotuneError):
            raise
        say(f"Training as written: {changes.reason(error)}")
    with without_interception():
        return plain(trainer=trainer, **args)


def tune(
    plain: Callable[..., Any], model: Any, args: tuple[Any, ...], kwargs: dict[str, Any], options: RunOptions
) -> Any:
    given = inspect.signature(plain).bind(*args, **kwargs)
    given.apply_defaults()
    by_name = given.arguments
    call = Call(model, None, tuner.training_arguments(kwargs) | {"resume": False})
    if is_training():
        return plain(*args, **kwargs)
    if reason := "Ray starts its own processes." if by_name.get("use_ray") else _why_left_alone(call, options):
        say(f"Training as written: {reason}")
        return plain(*args, **kwargs)
    run = None
    try:
        run = _run(choose(call, options, say, by_name["iterations"]))
    except Exception as error:
        say(f"Training as written: {changes.reason(error)}")
    with model_tune.trainings_under(run, kwargs.get("space") or ()) if run else contextlib.nullcontext():
        return plain(*args, **kwargs)

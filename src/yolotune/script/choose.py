"""Chooses the settings for a call: a given plan, a stored one, one that is tuned now, or what needs no timing."""

import contextlib
import dataclasses
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from yolotune import knobs
from yolotune.advice import untimed
from yolotune.advice.recommend import estimated_rates, starting_settings
from yolotune.domain.errors import YolotuneError
from yolotune.domain.job import Context
from yolotune.domain.options import Options
from yolotune.domain.result import Measured, Result
from yolotune.domain.settings import Settings
from yolotune.domain.units import duration
from yolotune.inputs.pinned import pinned_by
from yolotune.inputs.presets import load_preset
from yolotune.probe.cpu import busy_cores
from yolotune.report import changes, files, words
from yolotune.report.notebook import brief_progress
from yolotune.script import job as jobs
from yolotune.script.job import Call
from yolotune.script.plans import Shelf
from yolotune.script.wishes import Wishes
from yolotune.search.ledger import GRACE
from yolotune.search.space import baseline_settings
from yolotune.sweep import Limits, run_sweep
from yolotune.training.own import carry

SHARE = 0.05  # of the job's time, which tuning may take unless there is a budget
_SHORTEST_TUNING = 60.0  # seconds; the demo's sweep needs about that to stress-test one other setting
_NOT_IN_A_SCRIPT = [knob for knob in knobs.KNOBS if not knob.in_a_script]
Say = Callable[[str], None]


@dataclass(frozen=True)
class Choice:
    context: Context
    settings: Settings
    measured: Measured = field(default_factory=Measured)


def _given(context: Context, plan: Path | Result, say: Say) -> Choice:
    baseline = baseline_settings(context)
    kind, values, measured = pinned_by(files.plan_of(plan) if isinstance(plan, Result) else plan, baseline, say)
    if kind not in {None, baseline.kind}:
        say(f"The plan is for the device {kind}, and this call trains on {baseline.kind}, so it is not used.")
        return Choice(context, baseline)
    settings = baseline.but(**values)
    for knob in _NOT_IN_A_SCRIPT:
        if settings.get(knob.name) != knob.default:
            say(f"Left out, since the script's own code may not bear it: {knob.in_words(settings)}.")
            settings = settings.but(**{knob.name: knob.default})
    if settings.ranks > 1 and (settings.batch % settings.ranks or (settings.kind == "cpu" and context.job.arg("rect"))):
        say(f"The plan's {settings.ranks} ranks do not suit this call's batch or rect, so one process trains.")
        settings = settings.but(ranks=baseline.ranks)
    return Choice(context, settings, measured)


def _untimed(context: Context, reason: str, say: Say) -> Choice:
    say(f"Not tuned: {reason}")
    return Choice(context, untimed.settings(context, busy_cores(context.machine.cpu)))


def _estimated_seconds(context: Context) -> float:
    start = starting_settings(context)
    return context.job.training_seconds or estimated_rates(context, start).job_seconds(start)


def _tuned(call: Call, context: Context, options: Options, limits: Limits) -> Result:
    started, carried = time.monotonic(), carry.pack(call.model, call.trainer)
    with brief_progress() as progress:
        result, error = run_sweep(context.job, options, progress, started, limits, carried)
    if result.interrupted:
        raise KeyboardInterrupt
    if error:
        raise error
    return result


def _from(result: Result, context: Context, say: Say) -> Choice:
    assert result.plan and result.baseline
    plan = result.plan
    if plan.settings == result.baseline.settings and not plan.alternatives:
        return _untimed(
            context, "the time ran out before another setting was timed. A larger --budget would tell.", say
        )
    if plan.settings != result.baseline.settings and not plan.soaked:
        return _untimed(context, "the time ran out before the best settings were stress-tested. Raise --budget.", say)
    say(words.headline(result))
    if plan.settings == result.baseline.settings:
        return Choice(context, baseline_settings(context))
    return Choice(context, plan.settings, files.measured(result, plan))


def _found(call: Call, context: Context, wishes: Wishes, runs: int, say: Say) -> tuple[Choice, Path | None]:
    context, code = jobs.with_its_data(call, context)
    shelf = Shelf(context, code, wishes.cpu_ranks)
    result = None if wishes.fresh else shelf.take()
    if result and result.plan and result.plan.verdict != "faster" and (wishes.budget or 0) > result.budget_seconds:
        result = None
    if result:
        say(f"Using what was timed on {result.created[:10]} for this job and machine.")
    else:
        options, seconds = load_preset("default"), runs * _estimated_seconds(context)
        options = dataclasses.replace(options, budget=wishes.budget or min(options.budget, SHARE * seconds / GRACE))
        if not wishes.budget and options.budget < _SHORTEST_TUNING:
            short = f"the job takes an estimated {duration(seconds)}, and {SHARE:.0%} of that is too short to time it."
            return _untimed(context, f"{short} A budget, such as 3m, would.", say), None
        say(f"Timing this job for at most {duration(options.budget)}. Training starts after that.")
        left_alone = (*(knob.name for knob in _NOT_IN_A_SCRIPT), *["ranks"] * (not wishes.cpu_ranks))
        limits = Limits(wishes.fresh, left_alone=left_alone, share=None if wishes.budget else runs * SHARE / GRACE)
        try:
            shelf.put(result := _tuned(call, context, options, limits))
        except Exception as error:
            return _untimed(context, changes.reason(error), say), None
    choice = _from(result, context, say)
    return choice, shelf.plan_file if choice.measured.train_images else None


def choose(call: Call, wishes: Wishes, say: Say, runs: int = 1) -> Choice | None:
    """None leaves the call as it is. `runs` is how often the job will be trained."""
    try:
        context = jobs.without_its_data(call)
    except Exception as error:  # if the call is at fault, Ultralytics will say so in its own words
        say(f"Training as written: {changes.reason(error)}")
        return None
    if wishes.plan is not None:
        with contextlib.suppress(YolotuneError, OSError):  # it only decides how many workers the baseline has
            context = jobs.with_its_data(call, context)[0]
        choice, file = _given(context, wishes.plan, say), None
    else:
        try:
            choice, file = _found(call, context, wishes, runs, say)
        except Exception as error:
            choice, file = _untimed(context, changes.reason(error), say), None
    for line in changes.lines(choice.context, baseline_settings(choice.context), choice.settings):
        say(line)
    if file:
        say(f"To pin this plan: {wishes.how_to_reuse(file)}")
    return choice

"""Chooses a call's settings: from a given plan, a cached plan, a new sweep, or the changes that need no timing."""

import contextlib
import dataclasses
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from yolotune import knobs
from yolotune.advice import levels, untimed
from yolotune.advice.recommend import estimated_rates, starting_settings
from yolotune.api.run import job as jobs
from yolotune.api.run.first_plan import FirstPlan
from yolotune.api.run.given_plan import settings_from_plan
from yolotune.api.run.job import Call
from yolotune.api.run.plan_cache import PlanCache
from yolotune.api.run.run_options import RunOptions
from yolotune.api.sweep import Limits, run_sweep
from yolotune.domain.errors import YolotuneError
from yolotune.domain.job import Context
from yolotune.domain.options import Level, Options
from yolotune.domain.result import Measured, Result
from yolotune.domain.settings import Settings
from yolotune.domain.units import duration
from yolotune.inputs.presets import load_preset
from yolotune.knobs import added_processes
from yolotune.knobs.image_source import STAGED
from yolotune.report import changes, words
from yolotune.report.notebook import brief_progress
from yolotune.store import history, plans
from yolotune.store.run_record import RunRecord
from yolotune.training.usercode import carry, processes
from yolotune.tuning.predict import footprint
from yolotune.tuning.search.ledger import GRACE, budget_pays
from yolotune.tuning.search.space import baseline_settings, fixed_by_user_code

SHARE = 0.05  # the share of the job's time that tuning may take when the user gives no budget
_SHORTEST_TUNING = 60.0  # seconds; the demo's sweep needs about this long to stress-test one other setting
Say = Callable[[str], None]


@dataclass(frozen=True)
class Choice:
    context: Context
    settings: Settings
    measured: Measured = field(default_factory=Measured)
    plan_text: str | None = None
    """The text of the plan file, if a plan was tuned for this call."""
    cache: PlanCache | None = None
    """Where that plan is stored."""


def _adapted_to_call(context: Context, values: dict[str, Any], say: Say) -> Settings:
    """Apply another job's values to this call's baseline. Skip and report those that this call cannot use."""
    baseline = baseline_settings(context)
    settings = baseline.but(**values)
    if settings.get(STAGED.name):
        say(f"Not applied: {STAGED.in_words(settings)}, because your script's code may depend on the files.")
        settings = settings.but(**{STAGED.name: False})
    if context.job.asks_for_fp32 and settings.amp != "off":
        say(f"Not applied: amp={settings.amp}, because this call asks for full precision.")
        settings = settings.but(amp="off")
    if settings.ranks > 1 and (settings.batch % settings.ranks or (settings.kind == "cpu" and context.job.arg("rect"))):
        say(f"The plan's {settings.ranks} ranks do not suit this call's batch or rect, so one process trains.")
        settings = settings.but(ranks=baseline.ranks)
    return settings


def _from_given_plan(context: Context, plan: Path | Result, allowed: Level, say: Say) -> Choice:
    baseline = baseline_settings(context)
    kind, values, measured = settings_from_plan(
        plans.plan_of(plan) if isinstance(plan, Result) else plan, baseline, say
    )
    if kind not in {None, baseline.kind}:
        say(f"The plan is for the device {kind}, and this call trains on {baseline.kind}, so it is not used.")
        return Choice(context, baseline)
    settings = knobs.within(allowed, wanted := _adapted_to_call(context, values, say), baseline)
    if settings != wanted:
        say(f"Not applied, as --allow is {allowed}: {changes.listed(settings, wanted)}.")
    return Choice(context, settings, measured if settings == baseline.but(**values) else Measured())


def _size(context: Context) -> tuple[int, int, int]:
    return context.parameters, context.job.imgsz, context.data.images


def _from_first_plan(context: Context, first: FirstPlan, allowed: Level, say: Say) -> Choice:
    """Apply the plan of the script's first training to this call.

    A setting in which this call differs from the first is kept, because the script is comparing its values.
    """
    baseline = baseline_settings(context)
    if (baseline.kind, baseline.ranks) != (first.baseline.kind, first.baseline.ranks):
        return _untimed(context, allowed, "the script's first training had other devices.", say)
    say("Using the plan of this script's first training, so that they can be compared.")
    own = baseline.differences(first.baseline)
    values = {name: value for name, value in first.settings.differences(first.baseline).items() if name not in own}
    settings, modest = _adapted_to_call(context, values, say), {"batch": baseline.batch, "cache": baseline.cache}
    larger = any(now > then for now, then in zip(_size(context), first.size, strict=True))
    if larger and settings != settings.but(**modest) and (against := footprint.misfit(context, settings, 0)):
        say(f"Not applied: {changes.listed(settings.but(**modest), settings)}, because {against[1]}.")
        settings = settings.but(**modest)
    return Choice(context, settings)


def _untimed(context: Context, allowed: Level, reason: str, say: Say) -> Choice:
    say(f"Not tuned: {reason}")
    return Choice(context, untimed.settings(context, allowed, history.winner_of_the_model(context)))


def _estimated_seconds(context: Context) -> float:
    start = starting_settings(context)
    return context.job.training_seconds or estimated_rates(context, start).job_seconds(start)


def _tuned(call: Call, context: Context, preset: Options, limits: Limits) -> Result:
    started, carried = time.monotonic(), carry.pack(call.model, call.trainer)
    with brief_progress() as progress:
        result, error = run_sweep(context.job, preset, progress, started, limits, carried)
    if result.interrupted:
        raise KeyboardInterrupt
    if error:
        raise error
    return result


def _from_result(result: Result, context: Context, allowed: Level, say: Say) -> Choice:
    assert result.plan and result.baseline
    plan, baseline = result.plan, baseline_settings(context)
    pays = budget_pays(2 * result.budget_seconds, result.baseline.job_seconds, plan.speedup)
    hint = " A larger --budget would tell." * pays
    # Compare with the sweep's baseline, which may hold the batch that AutoBatch chose.
    if not (changed := plan.settings.differences(result.baseline.settings)):
        if not plan.alternatives:
            return _untimed(context, allowed, f"the time ran out before another setting was timed.{hint}", say)
        say(words.headline(result))
        return Choice(context, baseline)
    if not plan.stress_tested:
        return _untimed(context, allowed, f"the time ran out before the best settings were stress-tested.{hint}", say)
    if plan.verdict not in {"faster", "rescued"}:
        return _untimed(context, allowed, f"the gain of the best settings was not confirmed in time.{hint}", say)
    say(words.headline(result))
    return Choice(
        context,
        baseline.but(**changed),
        plans.measured(result, plan),
        plans.plan_text(result, words.evidence(result, plan)),
    )


def _from_cache(result: Result, cache: PlanCache, context: Context, allowed: Level, say: Say) -> Choice:
    if not (names := cache.left_out()):
        return dataclasses.replace(_from_result(result, context, allowed, say), cache=cache)
    say(f"An earlier run had to go on without {', '.join(names)}, so this one starts so. --fresh times the job again.")
    settings = _from_result(result, context, allowed, lambda line: None).settings  # its gain no longer holds
    kept = tuple(name for name in settings.accelerations if name not in names)
    return Choice(context, settings.but(accelerations=kept), cache=cache)


def _cached_or_tuned(call: Call, context: Context, code: str, options: RunOptions, runs: int, say: Say) -> Choice:
    cache, allowed = PlanCache(context, code, options.cpu_ranks, options.allow), options.allow
    result = None if options.fresh else cache.take()
    if result and result.plan and result.plan.verdict != "faster" and (options.budget or 0) > result.budget_seconds:
        result = None
    if result:
        say(f"Using what was timed on {result.created[:10]} for this job and machine.")
        return _from_cache(result, cache, context, allowed, say)
    preset, seconds = load_preset("default"), runs * _estimated_seconds(context)
    budget = options.budget or min(preset.budget, SHARE * seconds / GRACE)
    if not options.budget and budget < _SHORTEST_TUNING:
        short = f"the job takes an estimated {duration(seconds)}, and {SHARE:.0%} of that is too short to time it."
        advice = " A budget, such as 3m, would." * budget_pays(180, seconds)
        return _untimed(context, allowed, short + advice, say)
    say(f"Timing this job for at most {duration(budget)}. Training starts after that.")
    left_alone = (STAGED.name, *["ranks"] * (not options.cpu_ranks))
    limits = Limits(options.fresh, left_alone=left_alone, share=None if options.budget else runs * SHARE / GRACE)
    preset = dataclasses.replace(preset, budget=budget, allow=allowed, time_alone=False)  # only the plan is wanted
    cache.put(result := _tuned(call, context, preset, limits))
    return _from_cache(result, cache, context, allowed, say)


def _for_the_script(call: Call, context: Context, options: RunOptions, runs: int, say: Say) -> Choice:
    """Find a plan for the script's first call, and reuse it for the later calls."""
    with options.first.choosing:
        choice = None
        try:
            context, code = jobs.add_dataset(call, context)
            if not options.first.read():
                choice = _cached_or_tuned(call, context, code, options, runs, say)
        except Exception as error:
            choice = None if options.first.read() else _untimed(context, options.allow, changes.reason(error), say)
        if first := options.first.read():  # another process may have written it in the meantime
            return _from_first_plan(context, first, options.allow, say)
        assert choice
        options.first.write(FirstPlan(baseline_settings(context), choice.settings, _size(context)))
    if context.dataset and (choice.measured.train_images or _estimated_seconds(context) * SHARE >= _SHORTEST_TUNING):
        refusals = processes.refusals(call.model, call.trainer) | ({} if options.cpu_ranks else {"ranks": ""})
        if hint := levels.hint(context, options.allow, fixed_by_user_code(context, refusals)):
            say(hint)
    return choice


def _that_fit(context: Context, then: Settings, changed: list[str], allowed: Level) -> Settings:
    """Return settings for other hardware, with those of a run's changes that a sweep there would consider too."""
    fitting = safe = untimed.settings(context, allowed)
    for knob in (knobs.BY_NAME[name] for name in changed if then.kind == safe.kind and name in knobs.BY_NAME):
        if then.get(knob.name) in knob.values(context, fitting, Options()) and not knob.follows:
            fitting = fitting.but(**{knob.name: then.get(knob.name)})
    return safe if footprint.misfit(context, fitting, 0) else fitting


def _with_dataset_if_readable(call: Call, context: Context) -> Context:
    """For settings that are given: the dataset then only affects the baseline's workers, and what fits."""
    with contextlib.suppress(YolotuneError, OSError):
        return jobs.add_dataset(call, context)[0]
    return context


def as_before(call: Call, context: Context, options: RunOptions, record: RunRecord, hardware: str) -> Choice:
    """Choose the settings that the call's earlier run had. The script's later trainings then get them too."""
    context = _with_dataset_if_readable(call, context)
    settings = baseline = baseline_settings(context)
    if then := record.settings:
        is_moved = record.identity and record.identity.hardware != hardware
        if is_moved or (then.kind, then.device.count(",")) != (baseline.kind, baseline.device.count(",")):
            settings = _that_fit(context, then, [*record.changed], options.allow)
        else:
            settings = baseline.but(**{name: then.get(name) for name in record.changed})
    with options.first.choosing:
        if not options.first.read():
            options.first.write(FirstPlan(baseline, settings, _size(context)))
    return Choice(context, settings)


def choose(call: Call, options: RunOptions, say: Say, runs: int = 1) -> Choice:
    """Choose the call's settings and report what changes. `runs` is how many times the job will be trained."""
    context = jobs.context_without_dataset(call)
    if options.plan is None:
        choice = _for_the_script(call, context, options, runs, say)
    else:
        context = _with_dataset_if_readable(call, context)
        choice = _from_given_plan(context, options.plan, options.allow, say)
    settings, baseline = choice.settings, baseline_settings(choice.context)
    if added_processes.would_differ(settings, baseline):
        settings, refused = added_processes.without_refused(
            settings, baseline, processes.refusals(call.model, call.trainer)
        )
        for line in refused:
            say(line)
    for line in changes.lines(choice.context, baseline, settings):
        say(line)
    return choice if settings == choice.settings else Choice(choice.context, settings, cache=choice.cache)

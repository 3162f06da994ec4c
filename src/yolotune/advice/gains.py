"""Splits a plan's speed-up among its changes. Few were timed alone, so the shares are estimated from all trials."""

import math
from dataclasses import dataclass

from yolotune import knobs
from yolotune.domain.options import Options
from yolotune.domain.result import Result
from yolotune.domain.settings import Settings
from yolotune.domain.trial import Trial
from yolotune.tuning.search.space import Space
from yolotune.tuning.search.time_model import TimeModel


@dataclass(frozen=True)
class Change:
    words: str
    factor: float
    """This change's speed-up, on top of the earlier changes."""
    epoch_seconds: float
    """The epoch time with this change and the earlier ones."""


def _towards(space: Space, now: Settings, goal: Settings, name: str) -> Settings:
    """Set one knob to the goal's value, along with any other knobs that must change with it."""
    brought_along = space.move(now, name, goal.get(name)).differences(now)
    return now.but(**{other: goal.get(other) for other in (name, *brought_along)})


def _timings(result: Result) -> list[Trial]:
    return [
        t for t in result.trials if t.timed and t.epoch_seconds and t.costs and t.costs.device and t.requested.batch > 0
    ]


def _steps(result: Result, start: Settings, goal: Settings) -> list[tuple[str, float]]:
    """Return each change's description and its gain in log time. Each step takes the largest remaining gain."""
    timings = _timings(result)
    context = result.for_epochs_of(timings[0].epoch_seconds or 1)
    belief, space = TimeModel(context, timings, {}), Space(context, Options(), stock=False)
    steps = []
    while left := goal.differences(start):
        moves = {name: _towards(space, start, goal, name) for name in left}
        name = min(moves, key=lambda name: belief.log_time(moves[name]))
        steps.append((knobs.BY_NAME[name].in_words(goal), belief.log_time(start) - belief.log_time(moves[name])))
        start = moves[name]
    return steps


def changes(result: Result) -> list[Change]:
    """Return the plan's changes, with factors scaled so that their product is the measured speed-up."""
    baseline, plan = result.baseline, result.plan
    if not (baseline and plan and plan.speedup and plan.epoch_seconds and _timings(result)):
        return []
    if min(baseline.settings.batch, plan.settings.batch) < 1:  # AutoBatch never said what it chose
        return []
    steps = _steps(result, baseline.settings, plan.settings)
    weights = [abs(gain) + 1e-9 for _, gain in steps]
    unexplained = math.log(plan.speedup) - sum(gain for _, gain in steps)
    found, seconds = [], plan.epoch_seconds * plan.speedup
    for (words, gain), weight in zip(steps, weights, strict=True):
        factor = math.exp(gain + unexplained * weight / sum(weights))
        found.append(Change(words, factor, seconds := seconds / factor))
    return found

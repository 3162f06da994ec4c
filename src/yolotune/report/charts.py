"""The geometry of the report's charts. The template draws it."""

import math
from collections import defaultdict
from dataclasses import dataclass
from statistics import geometric_mean, variance

from yolotune.cost import footprint
from yolotune.domain.result import Result
from yolotune.domain.settings import Settings
from yolotune.domain.trial import STRESS_TEST
from yolotune.domain.units import duration, size
from yolotune.report import words

LEFT, RIGHT, TOP, BOTTOM = 44, 390, 12, 200


@dataclass(frozen=True)
class Point:
    x: float
    y: float
    low: float
    high: float
    role: str
    label: str


@dataclass(frozen=True)
class Scatter:
    knob: str
    points: list[Point]
    x_ticks: list[tuple[float, int]]
    y_ticks: list[tuple[float, str]]


@dataclass(frozen=True)
class Bar:
    name: str
    caption: str
    parts: list[tuple[str, float, str]]
    """Each part's kind, its width in percent, and its label."""


def _rates(result: Result) -> dict[Settings, list[float]]:
    rates = defaultdict(list)
    for trial in result.trials:
        if trial.images_per_second and trial.purpose != STRESS_TEST:
            rates[trial.requested].append(trial.images_per_second)
    return rates


def noise(result: Result) -> float | None:
    """The spread between processes of one setting, pooled over those that were repeated."""
    repeated = [[math.log(rate) for rate in rates] for rates in _rates(result).values() if len(rates) > 1]
    freedom = sum(len(logs) - 1 for logs in repeated)
    return math.sqrt(sum(variance(logs) * (len(logs) - 1) for logs in repeated) / freedom) if freedom else None


def scatter(result: Result, knob: str) -> Scatter | None:
    if not (rates := _rates(result)):
        return None
    spread, roles = noise(result) or 0.0, {a.settings: name for name, a in reversed(words.answers(result).items())}
    highest = max(map(geometric_mean, rates.values())) * math.exp(2 * spread)
    step = next(
        s * 10 ** math.floor(math.log10(highest / 5))
        for s in (1, 2, 5, 10)
        if s * 10 ** math.floor(math.log10(highest / 5)) >= highest / 5
    )
    lines = math.ceil(highest / step)

    def height(rate: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * rate / float(lines * step), 1)

    values = sorted({getattr(settings, knob) for settings in rates})
    slot, points, ticks = (RIGHT - LEFT) / len(values), [], []
    for place, value in enumerate(values):
        group = [settings for settings in rates if getattr(settings, knob) == value]
        ticks.append((round(LEFT + slot * (place + 0.5), 1), value))
        for index, settings in enumerate(group):
            rate, error = geometric_mean(rates[settings]), math.exp(2 * spread / math.sqrt(len(rates[settings])))
            x = round(ticks[-1][0] + min(14, 0.7 * slot / len(group)) * (index - (len(group) - 1) / 2), 1)
            label = f"{settings}: {rate:.1f} images/s"
            points.append(
                Point(x, height(rate), height(rate / error), height(rate * error), roles.get(settings, "other"), label)
            )
    return Scatter(knob, points, ticks, [(height(line * step), f"{line * step:g}") for line in range(lines + 1)])


def time_bars(result: Result) -> list[Bar]:
    splits = {name: answer.split for name, answer in words.answers(result).items() if answer.split}
    if result.plan and result.plan.closed_split:
        splits["plan, last epochs without mosaic (estimate)"] = result.plan.closed_split
    longest = max((sum(split.values()) for split in splits.values()), default=1.0)
    return [
        Bar(
            name,
            f"{duration(sum(split.values()))}: {words.split_line(split)}",
            [
                (part, 100 * seconds / longest, f"{words.plain_word(part)}: {duration(seconds)}")
                for part, seconds in split.items()
            ],
        )
        for name, split in splits.items()
    ]


def memory_bars(result: Result) -> list[Bar]:
    bars = []
    for name, answer in words.answers(result).items():
        free = footprint.limits(result, answer.settings)
        for status, (resource, need) in footprint.needs(answer.footprint).items() if answer.footprint else ():
            if need and (limit := free[status]):
                kind = "over" if need > limit * (1 - result.headroom) else name
                bars.append(
                    Bar(
                        f"{name}: {resource}",
                        f"{size(need)} of {size(limit)}",
                        [(kind, min(100, 100 * need / limit), "")],
                    )
                )
    return bars

"""Computes the bars of the HTML report's charts. The template `page.html` draws them."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean

from yolotune.advice.gains import Change
from yolotune.domain.result import Result
from yolotune.domain.units import duration, size
from yolotune.report import words
from yolotune.tuning.predict import footprint


@dataclass(frozen=True)
class Bar:
    name: str
    caption: str
    parts: list[tuple[str, float, str]]
    """Each part's kind, its width in percent, and its label."""


def gain_bars(changes: Sequence[Change]) -> list[Bar]:
    """Return a bar for each change: the epoch time after it, and the time that it saves."""
    if not changes:
        return []
    times = [changes[0].epoch_seconds * changes[0].factor, *(change.epoch_seconds for change in changes)]
    scale = 100 / max(times)
    bars = [Bar("Your settings", f"{duration(times[0])} an epoch", [("baseline", scale * times[0], "")])]
    for change, (before, after) in zip(changes, pairwise(times), strict=True):
        saved = [("saved", scale * (before - after), f"saves {duration(before - after)}")] * (before > after)
        caption = f"{change.factor:.2f}×: {duration(before)} to {duration(after)}"
        bars.append(Bar(f"+ {change.words}", caption, [("plan", scale * after, ""), *saved]))
    return bars


def gpu_bars(result: Result) -> list[Bar]:
    """Return a bar for each answer: the mean GPU utilisation that NVML reported during its trials."""
    bars = []
    for name, answer in words.answers(result).items():
        seen = (trial.telemetry for trial in result.trials if trial.timed and trial.requested == answer.settings)
        if busy := [each.utilisation for each in seen if each and each.utilisation is not None]:
            bars.append(Bar(name, f"{fmean(busy):.0f}% busy", [(name, fmean(busy), "")]))
    return bars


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

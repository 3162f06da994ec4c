"""Computes the bars of the HTML report's charts. The template `page.html` draws them."""

from dataclasses import dataclass
from statistics import fmean

from yolotune.domain.result import Result
from yolotune.domain.settings import MAIN_KNOBS
from yolotune.domain.units import duration, size
from yolotune.report import knob_table, words
from yolotune.tuning.predict import footprint


@dataclass(frozen=True)
class Bar:
    name: str
    caption: str
    parts: list[tuple[str, float, str]]
    """Each part's kind, its width in percent, and its label."""


def knob_bars(result: Result) -> list[Bar]:
    """Return a bar for each value of workers, batch, cache and AMP that was timed alone: its relative speed."""
    compared = {row.name for name in MAIN_KNOBS for row in knob_table.alternatives(result, name) if row.speedup}
    rows = [(row, row.speedup) for row in result.knobs if row.name in compared and row.speedup and row.against]
    scale, bars = 100 / max((speedup for _, speedup in rows), default=1), []
    for row, speedup in rows:
        answers = words.answers(result).items()
        users = [name for name, answer in answers if answer.settings.get(row.name) == row.value]
        used = ", ".join("yours" if name == "baseline" else name for name in users)
        caption = knob_table.timing(result, row) + f" ({used})" * bool(used)
        bars.append(Bar(f"{row.name} {row.value}", caption, [(users[0] if users else "gap", scale * speedup, "")]))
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

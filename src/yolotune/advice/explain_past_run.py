"""Explains a run from the epoch times and the arguments saved in its folder."""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby
from statistics import fmean, linear_regression, median
from typing import Any

from yolotune.domain.explanation import Epoch, Explanation, PastRun
from yolotune.domain.limits import Limit, TimeSpent
from yolotune.domain.result import Finding
from yolotune.domain.settings import Settings
from yolotune.domain.shell import Shell
from yolotune.domain.units import duration
from yolotune.knobs import ARGUMENTS

# Guessed thresholds, wide enough for the noise of a shared machine. Each is a ratio of epoch times.
_SLOWER, _SLOW_STRETCH, _STALL, _FASTER_WITHOUT_MOSAIC = 1.2, 1.35, 2.0, 1.15
# A slowdown must exceed this many standard errors. The bar is high because the best of many splits is tested.
_STANDARD_ERRORS = 5
_FEWEST = 2  # epochs on each side of a change
_MOST_SPLITS = 200
_WATCH = "yolotune explain --pid PID"


def _number(value: Any) -> float:
    return value if isinstance(value, int | float) else 0


def _first_without_mosaic(run: PastRun) -> float:
    args = run.asked | run.used
    has_mosaic = _number(args.get("mosaic")) > 0 and args.get("task") != "classify" and not args.get("time")
    closing = _number(args.get("close_mosaic"))
    return _number(args.get("epochs")) - closing + 1 if has_mosaic and closing else math.inf


def _typical(epochs: Sequence[Epoch]) -> float:
    return median(epoch.seconds for epoch in epochs)


def _span(epochs: Sequence[Epoch]) -> str:
    first, last = epochs[0].number, epochs[-1].number
    return f"epochs {first}–{last}" if last != first else f"epoch {first}"


def _stalls(epochs: Sequence[Epoch]) -> list[Epoch]:
    """Return the epochs that are far slower than their neighbours on both sides."""
    sides = ((epoch, epochs[max(0, i - 3) : i], epochs[i + 1 : i + 4]) for i, epoch in enumerate(epochs))
    sides = ((epoch, before, after or before[-1:]) for epoch, before, after in sides)  # the last may end a slow stretch
    return [
        epoch
        for epoch, before, after in sides
        if len(before) + len(after) > _FEWEST
        and all(epoch.seconds > _STALL * _typical(s) for s in (before, after) if s)
    ]


def _sum_of_squares(values: Sequence[float]) -> float:
    mean = fmean(values)
    return sum((value - mean) ** 2 for value in values)


def _slowdown(epochs: Sequence[Epoch], shell: Shell) -> Finding | None:
    """Report a lasting slowdown. Fit both a step and a slope to the log epoch times, and use the better fit."""
    count, logs = len(epochs), [math.log(epoch.seconds) for epoch in epochs]
    if count < 2 * _FEWEST:
        return None
    splits = range(_FEWEST, count - _FEWEST + 1, max(1, count // _MOST_SPLITS))
    step_residual, split = min((_sum_of_squares(logs[:i]) + _sum_of_squares(logs[i:]), i) for i in splits)
    line = linear_regression(range(count), logs)
    slope_residual = _sum_of_squares([value - line.slope * i for i, value in enumerate(logs)])
    is_step, third = step_residual <= slope_residual, max(_FEWEST, count // 3)
    before, after = (epochs[:split], epochs[split:]) if is_step else (epochs[:third], epochs[-third:])
    ratio = _typical(after) / _typical(before)
    error = math.sqrt(min(step_residual, slope_residual) / (count - 2) * (1 / len(before) + 1 / len(after)))
    if ratio < _SLOWER or math.log(ratio) < _STANDARD_ERRORS * error:
        return None
    times = (
        f"{duration(_typical(after))} in {_span(after)}, {ratio:.2f}× the {duration(_typical(before))} "
        f"in {_span(before)}."
    )
    fix = shell.remarked(_WATCH, "while it is slow")
    if is_step:
        causes = "Usual causes are another job, a hot GPU, or images that no longer stay in RAM."
        return Finding("slowdown", "warning", f"It slowed at epoch {after[0].number}: {times} {causes}", fix)
    causes = "Usual causes are growing memory, heat, or validation that finds more boxes."
    return Finding("drift", "warning", f"It slows steadily: {times} {causes}", fix)


def _slow_stretch(epochs: Sequence[Epoch], shell: Shell) -> Finding | None:
    """Report a temporary slowdown: several slow epochs in a row, with normal ones before and after."""
    usual = _typical(epochs) if epochs else 0
    runs = [(slow, [*run]) for slow, run in groupby(epochs, lambda epoch: epoch.seconds > _SLOW_STRETCH * usual)]
    stretches = [run for slow, run in runs[1:-1] if slow and len(run) > _FEWEST]
    if not (worst := max(stretches, key=lambda run: sum(epoch.seconds - usual for epoch in run), default=None)):
        return None
    if sum(epoch.number > worst[-1].number for epoch in epochs if epoch.seconds <= _SLOW_STRETCH * usual) < _FEWEST:
        return None
    message = (
        f"It slowed at epoch {worst[0].number}, and recovered: {duration(_typical(worst))} in {_span(worst)}, "
        f"{_typical(worst) / usual:.2f}× the usual {duration(usual)}. The usual cause is another job."
    )
    return Finding("slowdown", "warning", message, shell.remarked(_WATCH, "while it is slow"))


def _findings(run: PastRun, steady: Sequence[Epoch], shell: Shell) -> Iterator[Finding]:
    validates_rarely = bool(run.settings and run.settings.get("val_every"))
    stalls = [] if validates_rarely else _stalls(steady)
    usual, closing = [epoch for epoch in steady if epoch not in stalls], _first_without_mosaic(run)
    with_mosaic = [epoch for epoch in usual if epoch.number < closing]
    if slowdown := _slow_stretch(with_mosaic, shell) or _slowdown(usual, shell) or _slowdown(with_mosaic, shell):
        yield slowdown
    if stalls:
        worst = max(stalls, key=lambda epoch: epoch.seconds)
        message = (
            f"{len(stalls)} of {len(run.epochs)} epochs stalled. Epoch {worst.number} took {duration(worst.seconds)}, "
            f"where {duration(_typical(usual))} is usual. Another job, slow storage or a sleeping machine does that."
        )
        yield Finding("stalls", "warning", message, "yolotune doctor")
    if steady and (first := run.epochs[0]).seconds > _STALL * _typical(steady):
        message = (
            f"Epoch {first.number} took {duration(first.seconds)}, and later ones {duration(_typical(steady))}. "
            "It fills caches and starts the device, so do not judge a run by it."
        )
        yield Finding("slow-start", "info", message, shell.remarked("yolotune doctor", "finds slow storage"))


def _by_mosaic(run: PastRun, steady: Sequence[Epoch]) -> tuple[Limit | None, str]:
    """Test whether the loader is the limit by comparing epochs with and without mosaic. Also return the evidence.

    Without mosaic, the loader has about half the work and the device has nearly the same.
    """
    closing = _first_without_mosaic(run)
    before = [epoch for epoch in steady if epoch.number < closing][-5:]
    after = [epoch for epoch in steady if epoch.number > closing][:5]
    if min(len(before), len(after)) < _FEWEST:
        return None, f"Epoch times alone do not show the limit. `{_WATCH}` watches a run while it trains."
    times = f"An epoch took {duration(_typical(before))} with mosaic, and {duration(_typical(after))} without it."
    apart = min(epoch.seconds for epoch in before) > max(epoch.seconds for epoch in after)
    if apart and _typical(before) > _FASTER_WITHOUT_MOSAIC * _typical(after):
        return "loader", f"{times} Mosaic is the loader's work, so training waited for it."
    return None, f"{times} That does not point to the loader. `{_WATCH}` tells the other limits apart."


def _by_record(time: TimeSpent) -> tuple[Limit, str]:
    parts = {
        "the steps": time.steps,
        "waiting for data": time.waiting,
        "validation": time.validation,
        "saving checkpoints": time.checkpoint,
    }
    shares = ", ".join(f"{name} {seconds / (sum(parts.values()) or 1):.0%}" for name, seconds in parts.items())
    busy = "" if time.gpu_percent is None else f" The GPU was {time.gpu_percent:.0f}% busy."
    return time.limit, f"yolotune recorded where its time went: {shares}.{busy}"


def applied_settings(run: PastRun, remarks: bool = True) -> dict[str, str]:
    """Return the settings that the run really used, as text.

    Ultralytics writes `args.yaml` before it adjusts workers and batch. The checkpoint has the adjusted values.
    """
    used = run.asked | run.used
    if str(used.get("device")) in {"cpu", "mps"} and "workers" in used and not run.standalone:
        used["workers"] = 0
    planned = run.settings.as_dict() if run.settings else {}
    shown = {}
    for name in ("model", "weights", "imgsz", "device", "batch", "batch_size", "workers", "cache"):
        if (value := planned.get(name, used.get(name))) not in (None, ""):
            changed = remarks and name in {"batch", "workers"} and run.asked.get(name, value) != value and not planned
            shown[name] = f"{value}" + f" (not the {run.asked.get(name)} in args.yaml)" * changed
    if "cache" in shown:
        shown["cache"] = str(ARGUMENTS["cache"].read(shown["cache"], Settings()))
    if run.settings:
        more = {"amp": run.settings.amp, "ranks": str(run.settings.ranks), "also": run.settings.extras()}
        shown |= {name: value for name, value in more.items() if value}
    return shown


def explained(run: PastRun, shell: Shell) -> Explanation:
    closing = _first_without_mosaic(run)  # the loader restarts at this epoch
    validated_alone = run.asked.get("epochs") if run.asked.get("val") is False else None
    steady = [
        epoch for epoch in run.epochs if not epoch.starts_a_process and epoch.number not in (closing, validated_alone)
    ]
    limit, evidence = _by_record(run.time) if run.time else _by_mosaic(run, steady)
    if not (run.epochs or run.time):
        evidence = f"The folder has no epoch times: the run is too young, or does not record them. Try `{_WATCH}`."
    return Explanation(
        limit=limit,
        evidence=(evidence,),
        findings=tuple(_findings(run, steady, shell)),
        epoch_seconds=_typical(steady or run.epochs) if run.epochs else None,
        epochs=run.epochs,
        settings=applied_settings(run),
    )

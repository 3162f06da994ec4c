"""What sweeps and estimates have measured on this machine, as corrections that `recommend` applies to its guesses."""

import math
from pathlib import Path

from yolotune.domain.job import Context
from yolotune.domain.result import Timing
from yolotune.measure.history import History

_HISTORY = History("timings", Timing, kept=50)


def read(file: Path) -> list[Timing]:
    return [each for each in _HISTORY.read(file) if min(each.device, each.loader, each.parameters, each.imgsz) > 0]


def nearest(context: Context, kind: str) -> Timing | None:
    """The latest of those on this kind of device whose job is most like this one."""

    def unlikeness(timing: Timing) -> tuple[float, ...]:
        job = context.job
        apart = abs(math.log(timing.parameters / context.parameters)) + 2 * abs(math.log(timing.imgsz / job.imgsz))
        return timing.task != job.task, apart, timing.model != job.model, timing.data != context.data.fingerprint

    return min(
        (each for each in reversed(read(_HISTORY.file(context))) if each.kind == kind), key=unlikeness, default=None
    )


def remember(context: Context, timing: Timing) -> None:
    _HISTORY.write(file := _HISTORY.file(context), [*read(file), timing])

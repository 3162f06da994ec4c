"""What sweeps and estimates have measured on this machine, as corrections that `recommend` applies to its guesses."""

import contextlib
import json
import math
from pathlib import Path

from yolotune import storage
from yolotune.domain import SCHEMA
from yolotune.domain.errors import YolotuneError
from yolotune.domain.job import Context
from yolotune.domain.result import Timing
from yolotune.measure.journal import machine_key

_KEPT = 50


def _file(context: Context) -> Path:
    return storage.cache_dir() / "timings" / f"{storage.digest(machine_key(context))}.json"


def read(file: Path) -> list[Timing]:
    """They only sharpen an estimate, so a file that cannot be read holds none."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, YolotuneError):
        stored = json.loads(file.read_bytes())
        timings = storage.load(list[Timing], stored["timings"]) if stored["schema"] == SCHEMA else []
        return [each for each in timings if min(each.device, each.loader, each.parameters, each.imgsz) > 0]
    return []


def nearest(context: Context, kind: str) -> Timing | None:
    """The latest of those on this kind of device whose job is most like this one."""

    def unlikeness(timing: Timing) -> tuple[float, ...]:
        job = context.job
        apart = abs(math.log(timing.parameters / context.parameters)) + 2 * abs(math.log(timing.imgsz / job.imgsz))
        return timing.task != job.task, apart, timing.model != job.model, timing.data != context.data.fingerprint

    return min((each for each in reversed(read(_file(context))) if each.kind == kind), key=unlikeness, default=None)


def remember(context: Context, timing: Timing) -> None:
    timings = [*read(file := _file(context)), timing][-_KEPT:]
    with contextlib.suppress(YolotuneError):  # a sweep is still worth having where the cache is read-only
        storage.write_atomically(file, json.dumps(storage.plain({"schema": SCHEMA, "timings": timings})))

"""A short list of records for this machine and these versions, in the cache folder."""

import contextlib
import json
import math
from dataclasses import dataclass
from pathlib import Path
from types import GenericAlias
from typing import Any, Generic, TypeVar

from yolotune.domain import SCHEMA
from yolotune.domain.errors import YolotuneError
from yolotune.domain.job import Context
from yolotune.domain.records import digest, load, plain
from yolotune.domain.result import Timing
from yolotune.domain.settings import Settings
from yolotune.store import folders, writing
from yolotune.store.journal import machine_key

T = TypeVar("T")


@dataclass(frozen=True)
class History(Generic[T]):
    name: str
    """Of its folder, and of the list in its files."""
    kind: type[T]
    kept: int

    def file(self, context: Context) -> Path:
        return folders.cache_dir() / self.name / f"{digest(machine_key(context))}.json"

    def read(self, file: Path) -> list[T]:
        """They are only hints, so a file that cannot be read holds none."""
        listed: Any = GenericAlias(list, self.kind)
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError, YolotuneError):
            stored = json.loads(file.read_bytes())
            return load(listed, stored[self.name]) if stored["schema"] == SCHEMA else []
        return []

    def write(self, file: Path, records: list[T]) -> None:
        content = {"schema": SCHEMA, self.name: records[-self.kept :]}
        with contextlib.suppress(YolotuneError):  # a sweep is still worth having where the cache is read-only
            writing.write_atomically(file, json.dumps(plain(content)))


@dataclass(frozen=True)
class Winner:
    task: str
    parameters: int
    imgsz: int
    settings: Settings


WINNERS = History("winners", Winner, kept=20)


def nearest_winner(context: Context) -> Settings | None:
    """The latest of those whose step is most like this job's."""

    def unlikeness(winner: Winner) -> tuple[bool, ...]:
        job = context.job
        return winner.task != job.task, winner.parameters != context.parameters, winner.imgsz != job.imgsz

    found = min(reversed(WINNERS.read(WINNERS.file(context))), key=unlikeness, default=None)
    return found.settings if found else None


def remember_winner(context: Context, settings: Settings) -> None:
    winner = Winner(context.job.task, context.parameters, context.job.imgsz, settings)
    WINNERS.write(file := WINNERS.file(context), [*WINNERS.read(file), winner])


TIMINGS = History("timings", Timing, kept=50)


def read_timings(file: Path) -> list[Timing]:
    return [each for each in TIMINGS.read(file) if min(each.device, each.loader, each.parameters, each.imgsz) > 0]


def nearest_timing(context: Context, kind: str) -> Timing | None:
    """The latest of those on this kind of device whose job is most like this one."""

    def unlikeness(timing: Timing) -> tuple[float, ...]:
        job = context.job
        apart = abs(math.log(timing.parameters / context.parameters)) + 2 * abs(math.log(timing.imgsz / job.imgsz))
        return timing.task != job.task, apart, timing.model != job.model, timing.data != context.data.fingerprint

    return min(
        (each for each in reversed(read_timings(TIMINGS.file(context))) if each.kind == kind),
        key=unlikeness,
        default=None,
    )


def remember_timing(context: Context, timing: Timing) -> None:
    TIMINGS.write(file := TIMINGS.file(context), [*read_timings(file), timing])

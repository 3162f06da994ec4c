"""Stores what earlier sweeps on this machine found: their best settings, and how timings compared with estimates."""

import contextlib
import json
import math
from dataclasses import dataclass
from pathlib import Path
from types import GenericAlias
from typing import Any, Generic, TypeVar

from yolotune.domain import SCHEMA, objects
from yolotune.domain.errors import YolotuneError
from yolotune.domain.job import Context
from yolotune.domain.records import digest, load, plain
from yolotune.domain.result import Timing
from yolotune.domain.settings import Settings
from yolotune.inputs import installed, paths
from yolotune.store import folders, writing
from yolotune.store.journal import machine_key

T = TypeVar("T")
# Users often change these between runs, and they do not affect an epoch's time.
_NO_BEARING_ON_SPEED = {
    *paths.OUTPUTS, "exist_ok", "cfg", "pretrained", "seed", "patience", "verbose", "plots", "save_period", "lr0",
    "lrf", "cos_lr", "momentum", "weight_decay", "warmup_epochs", "warmup_momentum", "warmup_bias_lr", "box", "cls",
    "dfl", "pose", "kobj",
}  # fmt: skip


def speed_facts(context: Context) -> tuple[Any, ...]:
    """Return all in the job that bears on an epoch's time, except for its model."""
    job, defaults = context.job, installed.default_args()
    args = {
        key: value if objects.fits_a_file(value) else type(value).__name__
        for key, value in job.args.items()
        if key not in _NO_BEARING_ON_SPEED and not (objects.fits_a_file(value) and value == defaults.get(key))
    }
    return job.task, job.imgsz, job.device, args, job.data, context.data.fingerprint


def job_key(context: Context) -> str:
    return digest(context.job.model, speed_facts(context))


@dataclass(frozen=True)
class History(Generic[T]):
    name: str
    """The name of its cache folder, and the key of the list in its files."""
    kind: type[T]
    most: int
    """The number of records that are kept."""

    def _file(self, context: Context) -> Path:
        return folders.place(self.name, digest(machine_key(context)))

    def read(self, file: Path) -> list[T]:
        """Return the file's records, or none if it cannot be read: they are only hints."""
        listed: Any = GenericAlias(list, self.kind)
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError, YolotuneError):
            stored = json.loads(file.read_bytes())
            return load(listed, stored[self.name]) if stored["schema"] == SCHEMA else []
        return []

    def newest_first(self, context: Context) -> list[T]:
        return self.read(self._file(context))[::-1]

    def add(self, context: Context, record: T) -> None:
        file = self._file(context)
        self.write(file, [*self.read(file), record])

    def write(self, file: Path, records: list[T]) -> None:
        content = {"schema": SCHEMA, self.name: records[-self.most :]}
        with contextlib.suppress(YolotuneError):  # a sweep is still worth having where the cache is read-only
            writing.write_atomically(file, json.dumps(plain(content)))


@dataclass(frozen=True)
class Winner:
    task: str
    parameters: int
    imgsz: int
    settings: Settings


WINNERS = History("winners", Winner, most=20)
LEFT_OUT = History("left_out", str, most=50)
"""The accelerations of a cached plan that a real run had to give up. Its file lies beside that plan."""


def nearest_winner(context: Context) -> Settings | None:
    """Return the settings of the past winner whose job is most like this one. The newest wins a tie."""

    def unlikeness(winner: Winner) -> tuple[bool, ...]:
        job = context.job
        return winner.task != job.task, winner.parameters != context.parameters, winner.imgsz != job.imgsz

    found = min(WINNERS.newest_first(context), key=unlikeness, default=None)
    return found.settings if found else None


def winner_of_the_model(context: Context) -> Settings | None:
    """Return the settings of the newest winner for this task and a model of this size."""
    same = (each for each in WINNERS.newest_first(context) if each.task == context.job.task)
    return next(
        (each.settings for each in same if math.isclose(each.parameters, context.parameters, rel_tol=0.1)), None
    )


def remember_winner(context: Context, settings: Settings) -> None:
    WINNERS.add(context, Winner(context.job.task, context.parameters, context.job.imgsz, settings))


TIMINGS = History("timings", Timing, most=50)


def nearest_timing(context: Context, kind: str) -> Timing | None:
    """Return the past timing on this kind of device whose job is most like this one. The newest wins a tie."""

    key = job_key(context)

    def unlikeness(timing: Timing) -> tuple[float, ...]:
        job = context.job
        apart = abs(math.log(timing.parameters / context.parameters)) + 2 * abs(math.log(timing.imgsz / job.imgsz))
        swept = timing.config is not None and timing.config.job == key
        return (
            not swept,
            timing.task != job.task,
            apart,
            timing.model != job.model,
            timing.data != context.data.fingerprint,
        )

    sound = (t for t in TIMINGS.newest_first(context) if min(t.device, t.loader, t.parameters, t.imgsz) > 0)
    return min((timing for timing in sound if timing.kind == kind), key=unlikeness, default=None)

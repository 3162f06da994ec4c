"""The plans that were confirmed on this machine. A sweep of another job tries the nearest one's settings early."""

import contextlib
import json
from dataclasses import dataclass
from pathlib import Path

from yolotune import storage
from yolotune.domain import SCHEMA
from yolotune.domain.errors import YolotuneError
from yolotune.domain.job import Context
from yolotune.domain.settings import Settings
from yolotune.measure.journal import machine_key

_KEPT = 20


@dataclass(frozen=True)
class Winner:
    task: str
    parameters: int
    imgsz: int
    settings: Settings


def _file(context: Context) -> Path:
    return storage.cache_dir() / "winners" / f"{storage.digest(machine_key(context))}.json"


def read(file: Path) -> list[Winner]:
    """They are only hints, so a file that cannot be read holds none."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, YolotuneError):
        stored = json.loads(file.read_bytes())
        return storage.load(list[Winner], stored["winners"]) if stored["schema"] == SCHEMA else []
    return []


def nearest(context: Context) -> Settings | None:
    """The latest of those whose step is most like this job's."""

    def unlikeness(winner: Winner) -> tuple[bool, ...]:
        job = context.job
        return winner.task != job.task, winner.parameters != context.parameters, winner.imgsz != job.imgsz

    found = min(reversed(read(_file(context))), key=unlikeness, default=None)
    return found.settings if found else None


def remember(context: Context, settings: Settings) -> None:
    winners = [*read(file := _file(context)), Winner(context.job.task, context.parameters, context.job.imgsz, settings)]
    with contextlib.suppress(YolotuneError):  # a sweep is still worth having where the cache is read-only
        storage.write_atomically(file, json.dumps(storage.plain({"schema": SCHEMA, "winners": winners[-_KEPT:]})))

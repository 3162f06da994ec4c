"""A short list of records for this machine and these versions, in the cache folder."""

import contextlib
import json
from dataclasses import dataclass
from pathlib import Path
from types import GenericAlias
from typing import Any, Generic, TypeVar

from yolotune import storage
from yolotune.domain import SCHEMA
from yolotune.domain.errors import YolotuneError
from yolotune.domain.job import Context
from yolotune.measure.journal import machine_key

T = TypeVar("T")


@dataclass(frozen=True)
class History(Generic[T]):
    name: str
    """Of its folder, and of the list in its files."""
    kind: type[T]
    kept: int

    def file(self, context: Context) -> Path:
        return storage.cache_dir() / self.name / f"{storage.digest(machine_key(context))}.json"

    def read(self, file: Path) -> list[T]:
        """They are only hints, so a file that cannot be read holds none."""
        listed: Any = GenericAlias(list, self.kind)
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError, YolotuneError):
            stored = json.loads(file.read_bytes())
            return storage.load(listed, stored[self.name]) if stored["schema"] == SCHEMA else []
        return []

    def write(self, file: Path, records: list[T]) -> None:
        content = {"schema": SCHEMA, self.name: records[-self.kept :]}
        with contextlib.suppress(YolotuneError):  # a sweep is still worth having where the cache is read-only
            storage.write_atomically(file, json.dumps(storage.plain(content)))

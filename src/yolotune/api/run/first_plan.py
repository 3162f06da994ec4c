"""Holds the plan of a script's first training. Later trainings reuse it, so that their results are comparable."""

import json
import mmap
import threading
from dataclasses import dataclass

from yolotune.domain import records
from yolotune.domain.settings import Settings

_BYTES = 1 << 14


@dataclass(frozen=True)
class FirstPlan:
    baseline: Settings
    settings: Settings
    size: tuple[int, int, int]
    """The job's parameter count, image size and image count. These decide how much memory the settings need."""


class SharedFirstPlan:
    """Stores the first plan in memory shared with forked processes, since a script may fork for each training."""

    def __init__(self) -> None:
        self.choosing = threading.Lock()
        self._memory = mmap.mmap(-1, _BYTES)

    def read(self) -> FirstPlan | None:
        text = self._memory[:].rstrip(b"\0")
        return records.load(FirstPlan, json.loads(text)) if text else None

    def write(self, first: FirstPlan) -> None:
        self._memory[:] = json.dumps(records.plain(first)).encode().ljust(_BYTES, b"\0")

"""The plan of a script's first training. Its other trainings get the same, because they are compared with it."""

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
    """The job's weights, image size and images, which decide the memory that the settings take."""


class SharedFirstPlan:
    """It lies in memory that forked processes share, as a script may give each training one of its own."""

    def __init__(self) -> None:
        self.choosing = threading.Lock()
        self._memory = mmap.mmap(-1, _BYTES)

    def read(self) -> FirstPlan | None:
        text = self._memory[:].rstrip(b"\0")
        return records.load(FirstPlan, json.loads(text)) if text else None

    def write(self, first: FirstPlan) -> None:
        self._memory[:] = json.dumps(records.plain(first)).encode().ljust(_BYTES, b"\0")

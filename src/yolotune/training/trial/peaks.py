"""Measures a trial's peak memory since its settings last changed."""

import contextlib
import re
import sys
from pathlib import Path
from typing import Any

import psutil

from yolotune.domain.settings import Settings
from yolotune.training import device
from yolotune.training.appliers.process import glibc


def _own_peak() -> int:
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    with contextlib.suppress(OSError):
        if found := re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text()):
            return 1024 * int(found[1])
    import resource

    return int(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024))


def held_now() -> int:
    with contextlib.suppress(psutil.Error, OSError):
        return int(psutil.Process().memory_info().rss)
    return 1


def _held_alone(pid: int) -> int:
    """Return the memory that only this worker holds. RSS would count a forked worker's shared pages many times."""
    worker = psutil.Process(pid)
    try:
        return int(worker.memory_full_info().uss)
    except (psutil.AccessDenied, OSError):  # macOS shows USS only to root; its spawned workers share few pages
        return int(worker.memory_info().rss)


class Peaks:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._ram_is_known = settings, True

    def follow(self, trainer: Any, now: Settings) -> None:
        """Reset the peaks if the settings have changed.

        Only Linux can reset the RAM peak, so elsewhere it becomes unknown.
        """
        before, self._settings = self._settings, now
        if before == now:
            return
        device.forget_memory(trainer.device)
        # A step of the same size needs the same heap, and would only have to map it again.
        if (before.rank_batch, before.amp) != (now.rank_batch, now.amp) and (libc := glibc()):
            libc.malloc_trim(0)
        try:
            Path("/proc/self/clear_refs").write_text("5")  # proc(5)
        except OSError:
            self._ram_is_known = False

    def ram_bytes(self, workers: list[int]) -> int | None:
        try:
            return _own_peak() + sum(map(_held_alone, workers)) if self._ram_is_known else None
        except (psutil.Error, OSError):
            return None

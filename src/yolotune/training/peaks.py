"""The most memory that a burst has held since its settings last changed."""

import contextlib
import re
import sys
from pathlib import Path
from typing import Any

import psutil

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


def _held_alone(pid: int) -> int:
    """Summing RSS would count a forked worker's shared pages again and again. Spawned ones share few."""
    worker = psutil.Process(pid)
    try:
        return int(worker.memory_full_info().uss)
    except (psutil.AccessDenied, OSError):  # macOS keeps it for root
        return int(worker.memory_info().rss)


class Peaks:
    def __init__(self) -> None:
        self._ram_is_known = True

    def reset(self, trainer: Any) -> None:
        """Only Linux can forget a process's peak. Elsewhere the peak of later settings is unknown."""
        device.forget_memory(trainer.device)
        if libc := glibc():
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

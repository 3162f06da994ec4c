"""Keeps torch's threads from spinning while another job needs their cores.

Between two operators the threads busy-wait. That is fastest on cores of their own, and many times slower when the
thread that they wait for has lost its core. Using fewer threads instead would make the weights depend on the load.
"""

import ctypes
import os
import sys
import threading
import time
from typing import NamedTuple

import psutil
import torch

_SECONDS = 0.3  # between two checks; the kernel counts CPU time only in hundredths of a second
_TOLERATED = 0.5  # how many of our cores other processes may use (a guess)


class _Reading(NamedTuple):
    time: float
    others: float
    """The CPU seconds that other processes have used on this process's cores."""


def _read() -> _Reading:
    cores = os.sched_getaffinity(0)
    times = (each for core, each in enumerate(psutil.cpu_times(percpu=True)) if core in cores)
    return _Reading(time.monotonic(), sum(each.user + each.nice + each.system for each in times) - time.process_time())


def _keep_an_idle_team(until: threading.Event) -> None:
    """Keep more idle OpenMP threads than there are cores, until the event is set.

    GNU OpenMP then stops spinning. It has no other switch for that once it is loaded.
    """
    if start := getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None):
        start(ctypes.CDLL(None).getpid, None, (os.cpu_count() or 1) + 1, 0)
        until.wait()


class Crowding:
    def __init__(self) -> None:
        self._last: _Reading | None = None
        self._over: threading.Event | None = None

    def look(self) -> None:
        if sys.platform != "linux" or (self._last and time.monotonic() - self._last.time < _SECONDS):
            return
        before, self._last = self._last, _read()
        if before:
            others = (self._last.others - before.others) / (self._last.time - before.time)
            if others < max(0, len(os.sched_getaffinity(0)) - torch.get_num_threads()) + _TOLERATED:
                self.end()
            elif not self._over:
                self._over = threading.Event()
                threading.Thread(target=_keep_an_idle_team, args=(self._over,), name="idle team", daemon=True).start()

    def end(self) -> None:
        if self._over:
            self._over.set()
            self._over = None

"""Keeps torch's threads from spinning while another job needs their cores.

Between two operators the threads busy-wait. That is fastest on cores of their own, and many times slower when the
thread that they wait for has lost its core. Using fewer threads instead would make the weights depend on the load.
"""

import contextlib
import ctypes
import os
import sys
import threading
import time
from collections.abc import Iterator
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


def _watch(threads: int, ended: threading.Event) -> None:
    last, over = _read(), None
    while not ended.wait(_SECONDS):
        before, last = last, _read()
        others = (last.others - before.others) / (last.time - before.time)
        is_crowded = others >= max(0, len(os.sched_getaffinity(0)) - threads) + _TOLERATED
        if is_crowded and not over:
            over = threading.Event()
            threading.Thread(target=_keep_an_idle_team, args=(over,), name="idle team", daemon=True).start()
        elif over and not is_crowded:
            over.set()
            over = None
    if over:
        over.set()


@contextlib.contextmanager
def watched(threads: int) -> Iterator[None]:
    """Watch the cores from a thread, since the checks at the start and validation suffer as much as steps do."""
    ended = threading.Event()
    if sys.platform == "linux" and threads > 1:
        threading.Thread(target=_watch, args=(threads, ended), name="crowding", daemon=True).start()
    try:
        yield
    finally:
        ended.set()

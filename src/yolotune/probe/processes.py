"""Tells whether a process still runs, and finds its descendants."""

import contextlib

import psutil


def is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error, OSError):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def with_descendants(pid: int) -> list[psutil.Process]:
    """Return the process and all that it has started, or nothing if it is gone."""
    with contextlib.suppress(psutil.Error, OSError):
        return [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
    return []

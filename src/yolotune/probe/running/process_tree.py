"""Finds a training's trainers and loader workers from any one of its processes, or from the shell that started it."""

import contextlib
import os
import re
import time
from pathlib import Path

import psutil

from yolotune.domain.errors import InputError

_TORCH_WORKER_NAME, _SERVER = "pt_data_worker", "multiprocessing.forkserver"
_WORKER = re.compile(rf"{_TORCH_WORKER_NAME}|multiprocessing[.-](spawn|fork)")
_HELPER = re.compile(r"resource_tracker|torch_shm_manager|compile_worker")
_FIND_IT = "Give the PID of the training's Python process; `nvidia-smi`, `top` or the Task Manager shows it."
_SAMPLING_SECONDS = 0.3
_LAUNCHER_BYTES = 8 << 20  # on Windows, a virtual environment's python.exe is small and only starts the real one


def _described(process: psutil.Process) -> str:
    with contextlib.suppress(psutil.Error):
        return " ".join([process.name(), *process.cmdline()])
    return ""


def _is_python(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return any("python" in os.path.basename(name).lower() for name in (*process.cmdline()[:1], process.name()))
    return False


def _is_worker(process: psutil.Process) -> bool:
    """Return whether this is a loader worker. A forked worker has its parent's command line; recent torch names it."""
    with contextlib.suppress(psutil.Error):
        parent = process.parent()
        if parent and _is_python(parent) and parent.memory_info().rss > _LAUNCHER_BYTES and not process.children():
            return bool(_WORKER.search(_described(process))) or process.cmdline() == parent.cmdline()
    return False


def _owner(worker: psutil.Process) -> psutil.Process:
    """Return the process that owns a worker: its parent, or the parent of the fork server that started it."""
    parent = worker.parent() or worker
    above = parent.parent() or parent
    return above if [_SERVER in _described(each) for each in (parent, above)] == [True, False] else parent


def _root(named: psutil.Process) -> psutil.Process:
    """Return the process's owner if it is a loader worker, or else the process itself.

    A trainer that multiprocessing started also looks like a worker, but is not one of several alike.
    """
    if _is_worker(named) and (_TORCH_WORKER_NAME in named.name() or sum(map(_is_worker, _owner(named).children())) > 2):
        return _owner(named)
    return named


def _busiest(processes: list[psutil.Process]) -> list[psutil.Process]:
    """Return the processes that use the most CPU time. This leaves out launchers such as torchrun, which only wait."""
    before = [sum(process.cpu_times()[:2]) for process in processes]
    time.sleep(_SAMPLING_SECONDS)
    used = [sum(process.cpu_times()[:2]) - start for process, start in zip(processes, before, strict=True)]
    return [process for process, seconds in zip(processes, used, strict=True) if seconds >= max(used) / 4]


def has_opened_cuda(process: psutil.Process) -> bool:
    """Return whether the process has a CUDA device open. Only Linux can tell; elsewhere this returns False."""
    files = Path("/proc", str(process.pid), "fd").glob("*")
    with contextlib.suppress(OSError):
        return any(os.path.realpath(file) in {"/dev/nvidia-uvm", "/dev/dxg"} for file in files)
    return False


def of(pid: int) -> tuple[list[psutil.Process], list[psutil.Process]]:
    """Return the trainers, first rank first, and their loader workers."""
    try:
        named = psutil.Process(pid)
        root = _root(named)
        members = [each for each in (root, *root.children(recursive=True)) if each.pid != os.getpid()]
        members = [each for each in members if _is_python(each) and not _HELPER.search(_described(each))]
        if not members:
            raise InputError(f"Process {pid} ({named.name()}) is not Python, and has not started Python.", _FIND_IT)
        workers = [each for each in members if each != root and _is_worker(each)]
        trainers = {*map(_owner, workers)} or {*_busiest(members)}
        return sorted(trainers, key=lambda trainer: (trainer.create_time(), trainer.pid)), workers
    except (psutil.NoSuchProcess, ValueError, OverflowError):
        raise InputError(f"No process {pid} is running here.", _FIND_IT) from None
    except psutil.AccessDenied:
        raise InputError(f"Process {pid} is another user's.", "Run this as that user.") from None

"""Applies the knobs that belong to the process rather than to the trainer."""

import contextlib
import ctypes
import functools
import os
import platform
import sys
from collections.abc import Sequence
from typing import Any

import psutil
import torch

from yolotune.training.appliers import Applier, crowding
from yolotune.training.seams import replaced

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # mallopt(3)
_MAPPED_BLOCKS, _FREE_BYTES = 3, 8  # `hblks` and `fordblks`, in mallinfo(3)
_FOR_NEW_PROCESSES = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}  # the same, for spawned workers
_LARGE_BLOCK = 40 << 20  # above the highest size that glibc would serve from its heap by default


class _MallInfo(ctypes.Structure):
    """The ten counts that mallinfo(3) returns."""

    _fields_ = (("counts", ctypes.c_uint * 10),)


@functools.cache
def glibc() -> Any:
    return ctypes.CDLL(None) if sys.platform == "linux" and platform.libc_ver()[0] == "glibc" else None


def _keep_freed_memory(keep: bool) -> None:
    """Tell glibc whether to keep freed memory.

    By default it returns each large tensor to the kernel, and pays a page fault per 4 KiB to get it again.
    """
    if libc := glibc():
        libc.mallopt(_M_MMAP_MAX, 0 if keep else 65536)
        libc.mallopt(_M_TRIM_THRESHOLD, -1 if keep else 64 << 20)


def _large_blocks_stay_on_the_heap() -> bool:
    if not (libc := glibc()):
        return False
    libc.mallinfo.restype, libc.malloc.restype = _MallInfo, ctypes.c_void_p
    before = libc.mallinfo()
    # Ask for more than the heap has free, so that glibc must either grow the heap or map a block.
    block = libc.malloc(ctypes.c_size_t(min(before.counts[_FREE_BYTES], 1 << 30) + _LARGE_BLOCK))  # never touched
    mapped = libc.mallinfo().counts[_MAPPED_BLOCKS] > before.counts[_MAPPED_BLOCKS]
    libc.free(ctypes.c_void_p(block))
    return not mapped


def _pin(cores: Sequence[int]) -> None:
    """Pin this process to the cores. On Linux each running thread has its own mask, and must be pinned too."""
    process = psutil.Process()
    if hasattr(os, "sched_setaffinity"):
        for thread in process.threads():
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(thread.id, cores)
    else:
        process.cpu_affinity(list(cores))


class Threads(Applier):
    always = True

    def change_process(self, undo: contextlib.ExitStack) -> None:
        self._undo = undo

    def created(self, trainer: Any) -> None:
        if self.settings.threads:  # the constructor has just set Ultralytics' own count
            self._undo.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(self.settings.threads)
            self._undo.enter_context(crowding.watched(self.settings.threads))

    def read_back(self, trainer: Any) -> Any:
        return torch.get_num_threads()


class Allocator(Applier):
    def change_process(self, undo: contextlib.ExitStack) -> None:
        if self.settings.allocator == "glibc":
            _keep_freed_memory(True)
            undo.callback(_keep_freed_memory, False)
            for name in _FOR_NEW_PROCESSES.keys() - os.environ.keys():
                os.environ[name] = _FOR_NEW_PROCESSES[name]
                undo.callback(os.environ.pop, name)
        elif "PYTORCH_CUDA_ALLOC_CONF" not in os.environ:
            os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
            undo.callback(os.environ.pop, "PYTORCH_CUDA_ALLOC_CONF")

    def read_back(self, trainer: Any) -> Any:
        if trainer.device.type == "cuda" and any(part.get("is_expandable") for part in torch.cuda.memory_snapshot()):
            return "expandable"
        return "glibc" if _large_blocks_stay_on_the_heap() else "default"


class Pin(Applier):
    def change_process(self, undo: contextlib.ExitStack) -> None:
        if self.cores:
            undo.callback(_pin, psutil.Process().cpu_affinity())
            _pin(self.cores)

    def read_back(self, trainer: Any) -> Any:
        return bool(self.cores) and set(psutil.Process().cpu_affinity()) == set(self.cores)


class CudnnBenchmark(Applier):
    def change_process(self, undo: contextlib.ExitStack) -> None:
        self._undo = undo

    def after_callbacks(self, trainer: Any, event: str) -> None:
        if event == "on_pretrain_routine_end":  # no sooner, or AutoBatch would give up and take 16
            self._undo.enter_context(replaced(torch.backends.cudnn, "benchmark", True))

    def read_back(self, trainer: Any) -> Any:
        return torch.backends.cudnn.benchmark


class Tf32(Applier):
    def change_process(self, undo: contextlib.ExitStack) -> None:
        undo.enter_context(replaced(torch.backends.cuda.matmul, "allow_tf32", True))

    def read_back(self, trainer: Any) -> Any:
        return torch.backends.cuda.matmul.allow_tf32


class Deterministic(Applier):
    def read_back(self, trainer: Any) -> Any:
        return torch.are_deterministic_algorithms_enabled()

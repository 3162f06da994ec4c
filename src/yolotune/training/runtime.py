"""Knobs that belong to the process rather than to the trainer."""

import contextlib
import ctypes
import os
import platform
from collections.abc import Iterator, Sequence

import psutil
import torch

from yolotune.domain.settings import Settings
from yolotune.training import internals

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # mallopt(3)


def _keep_freed_memory(keep: bool) -> None:
    """By default glibc hands each large tensor back to the kernel, and pays a page fault per 4 KiB to get it again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0 if keep else 65536)
        libc.mallopt(_M_TRIM_THRESHOLD, -1 if keep else 64 << 20)


def _pin(cores: Sequence[int]) -> None:
    """Linux keeps a mask for each thread, and threads that already run do not follow their process."""
    process = psutil.Process()
    if hasattr(os, "sched_setaffinity"):
        for thread in process.threads():
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(thread.id, cores)
    else:
        process.cpu_affinity(list(cores))


@contextlib.contextmanager
def process_settings(settings: Settings, cores: Sequence[int]) -> Iterator[None]:
    """Apply the knobs, and hand the process back as it was: it may be a user's notebook."""
    with contextlib.ExitStack() as undo:
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        if settings.allocator == "glibc":
            _keep_freed_memory(True)
            undo.callback(_keep_freed_memory, False)
        if settings.allocator == "expandable" and "PYTORCH_CUDA_ALLOC_CONF" not in os.environ:
            os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
            undo.callback(os.environ.pop, "PYTORCH_CUDA_ALLOC_CONF")
        if settings.pin and cores:
            undo.callback(_pin, psutil.Process().cpu_affinity())
            _pin(cores)
        if settings.cudnn_benchmark:
            undo.enter_context(internals.replaced(torch.backends.cudnn, "benchmark", True))
        if settings.tf32:
            undo.enter_context(internals.replaced(torch.backends.cuda.matmul, "allow_tf32", True))
        yield


def claim_devices(device: str) -> str:
    """The `device=` value that reaches these GPUs within CUDA_VISIBLE_DEVICES on every Ultralytics release."""
    if not device[:1].isdigit() or not internals.overwrites_visible_devices() or torch.cuda.is_initialized():
        return device
    wanted = device.split(",")
    if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
        wanted = [visible.split(",")[int(index)] for index in wanted]
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(wanted)
    torch.cuda.init()  # CUDA reads the variable now and never again
    return ",".join(map(str, range(len(wanted))))

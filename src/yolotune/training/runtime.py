"""Knobs that belong to the process rather than to the trainer."""

import contextlib
import ctypes
import multiprocessing.util
import os
import platform
import tempfile
from collections.abc import Iterator, Sequence

import psutil
import torch

from yolotune.domain.errors import InputError
from yolotune.domain.placement import gpu_indices
from yolotune.domain.settings import Settings
from yolotune.probe.storage import holds_sockets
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


def _make_room_for_sockets() -> None:
    """multiprocessing chooses the folder for its workers' sockets once, and under a long TMPDIR they would hang."""
    if not holds_sockets(tempfile.gettempdir()):
        with internals.replaced(tempfile, "tempdir", "/tmp"):
            multiprocessing.util.get_temp_dir()


@contextlib.contextmanager
def process_settings(settings: Settings, cores: Sequence[int]) -> Iterator[None]:
    """Apply the knobs, and hand the process back as it was: it may be a user's notebook."""
    _make_room_for_sockets()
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


def host_devices(device: str) -> str:
    """These GPUs as a release that overwrites CUDA_VISIBLE_DEVICES must be told them: by that variable's entries."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if not (visible and gpu_indices(device) and internals.overwrites_visible_devices()):
        return device
    return ",".join(visible.split(",")[int(index)] for index in device.split(","))


_claimed: list[str] = []


@contextlib.contextmanager
def claimed_devices(device: str) -> Iterator[str]:
    """The `device=` value that reaches these GPUs, and no other job's, on every Ultralytics release."""
    if not (gpu_indices(device) and internals.overwrites_visible_devices()):
        yield device
        return
    before, wanted = os.environ.get("CUDA_VISIBLE_DEVICES"), host_devices(device).split(",")
    own = ",".join(map(str, range(len(wanted))))
    if torch.cuda.is_initialized() and (wanted != _claimed[: len(wanted)] if _claimed else device != own):
        raise InputError(
            f"CUDA is already running here, and this Ultralytics release cannot move to the device {device}.",
            "Train in a new process, or upgrade Ultralytics.",
        )
    try:
        if not torch.cuda.is_initialized():
            _claimed[:] = wanted
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(wanted)
            torch.cuda.init()  # CUDA reads the variable now and never again
        yield own
    finally:
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        os.environ.update({} if before is None else {"CUDA_VISIBLE_DEVICES": before})

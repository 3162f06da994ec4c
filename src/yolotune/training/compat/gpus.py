"""Selects the requested GPUs, and never another job's, on releases that overwrite CUDA_VISIBLE_DEVICES."""

import contextlib
import os
from collections.abc import Iterator

import torch

from yolotune.domain.errors import InputError
from yolotune.domain.placement import gpu_indices
from yolotune.inputs import features

_claimed: list[str] = []


def as_on_the_host(device: str) -> str:
    """Translate GPU indices to entries of CUDA_VISIBLE_DEVICES, if this release overwrites that variable."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if not (visible and gpu_indices(device) and features.hides_gpus()):
        return device
    return ",".join(visible.split(",")[int(index)] for index in device.split(","))


@contextlib.contextmanager
def claimed(device: str) -> Iterator[str]:
    """Yield the `device=` value that selects these GPUs, and no other job's, on every Ultralytics release."""
    if not (gpu_indices(device) and features.hides_gpus()):
        yield device
        return
    before, wanted = os.environ.get("CUDA_VISIBLE_DEVICES"), as_on_the_host(device).split(",")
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

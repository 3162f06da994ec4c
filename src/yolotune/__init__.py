"""Finds the fastest stable settings for training Ultralytics YOLO on this machine."""

import importlib
from typing import TYPE_CHECKING, Any

from yolotune.domain import VERSION as __version__

if TYPE_CHECKING:
    from yolotune.api.doctor import doctor
    from yolotune.api.estimate import estimate_jobs
    from yolotune.api.explain import explain
    from yolotune.api.recommend import recommend
    from yolotune.api.run.intercept import enable
    from yolotune.api.sweep import SweepFailed, SweepInterrupted, sweep
    from yolotune.api.train import apply, train
    from yolotune.api.verify import verify
    from yolotune.domain.errors import InputError, YolotuneError

# The public names, by module. Each is imported on first use, so that `yolotune --help` loads none of them.
_NAMES_BY_MODULE = {
    "domain.errors": ("InputError", "YolotuneError"),
    "api.doctor": ("doctor",),
    "api.estimate": ("estimate_jobs",),
    "api.explain": ("explain",),
    "api.recommend": ("recommend",),
    "api.run.intercept": ("enable",),
    "api.sweep": ("SweepFailed", "SweepInterrupted", "sweep"),
    "api.train": ("apply", "train"),
    "api.verify": ("verify",),
}
__all__ = [
    "InputError", "SweepFailed", "SweepInterrupted", "YolotuneError", "__version__", "apply", "doctor", "enable",
    "estimate_jobs", "explain", "recommend", "sweep", "train", "verify",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    for module in (module for module, names in _NAMES_BY_MODULE.items() if name in names):
        return getattr(importlib.import_module(f"yolotune.{module}"), name)
    raise AttributeError(f"module 'yolotune' has no attribute {name!r}")

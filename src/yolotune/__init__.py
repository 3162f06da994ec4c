"""Finds the fastest stable settings for training Ultralytics YOLO on this machine."""

import importlib
import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any

from yolotune.domain import VERSION as __version__

if TYPE_CHECKING:
    from yolotune.domain.errors import InputError, YolotuneError
    from yolotune.estimate import doctor, recommend
    from yolotune.explanation import explain
    from yolotune.forecast import estimate_jobs
    from yolotune.launch import apply, train
    from yolotune.script.intercept import enable
    from yolotune.sweep import SweepFailed, SweepInterrupted, sweep
    from yolotune.verification import verify

# Imported on first use, so that `yolotune --help` loads none of them.
_HOMES = {
    "InputError": "domain.errors",
    "YolotuneError": "domain.errors",
    "doctor": "estimate",
    "recommend": "estimate",
    "estimate_jobs": "forecast",
    "explain": "explanation",
    "enable": "script.intercept",
    "apply": "launch",
    "train": "launch",
    "SweepFailed": "sweep",
    "SweepInterrupted": "sweep",
    "sweep": "sweep",
    "verify": "verification",
}
__all__ = [
    "InputError", "SweepFailed", "SweepInterrupted", "YolotuneError", "__version__", "apply", "doctor", "enable",
    "estimate_jobs", "explain", "recommend", "sweep", "train", "verify",
]  # fmt: skip


class _Package(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'yolotune' has no attribute {name!r}")
        return getattr(importlib.import_module(f"yolotune.{_HOMES[name]}"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        """Importing the module `yolotune.sweep` must not hide the function of that name."""
        if not (name in _HOMES and isinstance(value, ModuleType)):
            super().__setattr__(name, value)


sys.modules[__name__].__class__ = _Package

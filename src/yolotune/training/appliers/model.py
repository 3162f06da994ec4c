"""Reads back the knobs that an Ultralytics argument, the ranks or an acceleration applies."""

from typing import Any

from yolotune.training import ranks
from yolotune.training.appliers import Applier
from yolotune.training.compat import models


class Batch(Applier):
    always = True

    def read_back(self, trainer: Any) -> Any:
        return int(trainer.batch_size)


class Ranks(Applier):
    always = True

    def read_back(self, trainer: Any) -> Any:
        return ranks.size()


class Device(Applier):
    always = True

    def read_back(self, trainer: Any) -> Any:
        # Compare only the kind of device: a rank sees only its own GPU, which older releases also renumber.
        kind = next(trainer.model.parameters()).device.type
        return self.settings.device if kind == self.settings.kind else kind


class Amp(Applier):
    always = True

    def read_back(self, trainer: Any) -> Any:
        if trainer.amp:
            return "fp16" if trainer.scaler.is_enabled() else "bf16"
        return "bf16" if "bf16" in self.guard.in_effect() else "off"


class Layout(Applier):
    always = True

    def read_back(self, trainer: Any) -> Any:
        kernels = [p for p in trainer.model.parameters() if p.ndim == 4 and p.shape[1] > 1 and p.shape[2] > 1]
        return any(not kernel.is_contiguous() for kernel in kernels)


class Compile(Applier):
    always = True

    def read_back(self, trainer: Any) -> Any:
        return models.is_compiled(trainer.model)


class Accelerations(Applier):
    def read_back(self, trainer: Any) -> Any:
        return tuple(name for name in self.settings.accelerations if name in self.guard.in_effect())

"""Adds up where a real run's time goes, so that `explain` can name its limit later."""

import time
from collections import Counter
from typing import Any

from yolotune.domain.limits import TimeSpent
from yolotune.training import device
from yolotune.training.step_clock import Step
from yolotune.training.trainer import Hook, Plain

_READ_THE_GPU_EVERY = 1.0  # seconds


class TimeKeeper(Hook):
    dispensable = True

    def __init__(self) -> None:
        self._totals: Counter[str] = Counter()
        self._epochs, self._read_at = 0, time.monotonic()
        self._device: Any = None

    def _add(self, **amounts: float) -> None:
        self._totals.update(amounts)

    def saw(self, step: Step) -> None:
        self._add(waiting=step.wait, steps=step.work)
        if time.monotonic() - self._read_at >= _READ_THE_GPU_EVERY:
            self._read_at = time.monotonic()
            if (busy := device.utilisation(self._device)) is not None:
                self._add(busy=busy, readings=1)

    def before_callbacks(self, trainer: Any, event: str) -> None:
        if event == "on_train_epoch_start":
            self._device, self._epochs = trainer.device, self._epochs + 1
            if self._epochs == 2:  # the first fills caches and starts the device
                self._totals.clear()

    def _timed(self, part: str, plain: Plain) -> Any:
        start, result = time.perf_counter(), plain()
        self._add(**{part: time.perf_counter() - start})
        return result

    def validate(self, trainer: Any, plain: Plain) -> Any:
        return self._timed("validation", plain)

    def save_model(self, trainer: Any, plain: Plain) -> Any:
        return self._timed("checkpoint", plain)

    def spent(self, trainer: Any) -> TimeSpent | None:
        if not (totals := self._totals)["steps"]:
            return None
        overlaps = bool(getattr(trainer.train_loader, "num_workers", 0)) or trainer.device.type != "cpu"
        busy = totals["busy"] / totals["readings"] if totals["readings"] else None
        return TimeSpent(totals["waiting"], totals["steps"], totals["validation"], totals["checkpoint"], overlaps, busy)

"""Warns, once, when real training is much slower than its plan measured, or its dataset has another size."""

from collections.abc import Callable
from typing import Any

from yolotune.domain.result import Measured
from yolotune.training.step_clock import Step
from yolotune.training.trainer import Hook

# Guesses, wide enough that the usual noise of a shared machine raises no warning.
_WELL_BELOW, _OTHER_SIZE = 0.7, 0.2
_WARM_STEPS, _LEAST_STEPS, _LEAST_SECONDS = 10, 10, 20.0


class PaceWarning(Hook):
    dispensable = True

    def __init__(self, measured: Measured, warn: Callable[[str], None], ranks: int = 1) -> None:
        self._measured, self._warn, self._ranks = measured, warn, ranks
        self._steps, self._images = -_WARM_STEPS, 0
        self._wait = self._work = 0.0
        self._warned = False

    def before_callbacks(self, trainer: Any, event: str) -> None:
        if event == "on_train_start" and (expected := self._measured.train_images):
            images = len(trainer.train_loader.dataset)
            if abs(images / expected - 1) > _OTHER_SIZE:
                self._warn(f"The dataset has {images} training images; it had {expected} when measured.")

    def saw(self, step: Step) -> None:
        self._steps += 1
        if self._steps <= 0:
            return
        self._images += step.images * self._ranks
        self._wait, self._work = self._wait + step.wait, self._work + step.work
        seconds, planned = self._wait + self._work, self._measured.images_per_second
        if self._warned or not planned or self._steps < _LEAST_STEPS or seconds < _LEAST_SECONDS:
            return
        rate, waiting = self._images / seconds, self._wait / seconds
        if 0 < rate < _WELL_BELOW * planned:
            self._warned = True
            extra_wait = waiting / rate - (self._measured.wait_share or 0) / planned
            part = "loader" if extra_wait > (1 / rate - 1 / planned) / 2 else "device"
            self._warn(
                f"Training runs at {rate:.1f} images/s where the sweep measured {planned:.1f}. The {part} has slowed "
                f"({waiting:.0%} of the time goes to waiting for data). `yolotune doctor` may say why."
            )
        self._steps, self._images, self._wait, self._work = 0, 0, 0.0, 0.0

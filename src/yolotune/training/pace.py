"""Warns, once, when real training is not what its plan measured."""

import time
from collections.abc import Callable
from typing import Any

from yolotune.domain.result import Measured

_WELL_BELOW = 0.7
_WARM_STEPS, _LEAST_STEPS, _LEAST_SECONDS = 10, 10, 20.0


class Pace:
    def __init__(
        self, measured: Measured, warn: Callable[[str], None], clock: Callable[[], float] = time.perf_counter
    ) -> None:
        self._measured, self._warn, self._clock = measured, warn, clock
        self._last: float | None = None
        self._steps = -_WARM_STEPS
        self._wait = self._work = 0.0
        self._warned = False

    def observe(self, event: str, trainer: Any) -> None:
        now, expected = self._clock(), self._measured.train_images
        if event == "on_train_start" and expected and abs(len(trainer.train_loader.dataset) / expected - 1) > 0.2:
            self._warn(
                f"The dataset has {len(trainer.train_loader.dataset)} training images; it had {expected} when measured."
            )
        elif event == "on_train_epoch_start":
            self._last = now
        elif event in {"on_train_batch_start", "on_train_batch_end"} and self._last is not None:
            seconds, self._last = (now - self._last) * (self._steps >= 0), now
            if event == "on_train_batch_start":
                self._wait += seconds
            else:
                self._work += seconds
                self._steps += 1
                self._judge(len(trainer.train_loader.dataset) / len(trainer.train_loader))

    def _judge(self, batch: float) -> None:
        seconds, planned = self._wait + self._work, self._measured.images_per_second
        if self._warned or not planned or self._steps < _LEAST_STEPS or seconds < _LEAST_SECONDS:
            return
        rate, waiting = self._steps * batch / seconds, self._wait / seconds
        if rate < _WELL_BELOW * planned:
            self._warned = True
            extra_wait = waiting / rate - (self._measured.wait_share or 0) / planned
            stage = "loader" if extra_wait > (1 / rate - 1 / planned) / 2 else "device"
            self._warn(
                f"Training runs at {rate:.1f} images/s where the sweep measured {planned:.1f}. The {stage} has slowed "
                f"({waiting:.0%} of the time goes to waiting for data). `yolotune doctor` may say why."
            )
        self._steps, self._wait, self._work = 0, 0.0, 0.0


def paced(base: Any, pace: Pace) -> Any:
    class WatchedTrainer(base):  # type: ignore[misc]
        def run_callbacks(self, event: str) -> None:
            pace.observe(event, self)
            super().run_callbacks(event)

    return WatchedTrainer

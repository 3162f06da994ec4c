"""Times each training step, for both trials and real runs. It never waits for the device."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from yolotune.training import device
from yolotune.training.trainer import Hook, Plain


@dataclass
class Step:
    """The timings of one batch, in seconds by the host's clock."""

    images: int = 0
    wait: float = 0.0
    """The time from asking for the batch until it arrived."""
    work: float = 0.0
    """The time from the batch's arrival until the step ended. It includes `transfer` and `optimizer`."""
    transfer: float = 0.0
    optimizer: device.Span | None = None
    load: float = 0.0
    """The loader's time for reading and decoding. Like `augment`, it is known only in a trial."""
    augment: float = 0.0


class StepClock(Hook):
    dispensable = True

    def __init__(self, *listeners: Callable[[Step], None]) -> None:
        self._listeners, self._mark = listeners, time.perf_counter()
        self.step = Step()

    def _lap(self) -> float:
        before, self._mark = self._mark, time.perf_counter()
        return self._mark - before

    def asked(self) -> None:
        self._lap()

    def received(self) -> None:
        self.step = Step(wait=self._lap())

    def finished(self) -> None:
        self.step.work = self._lap()
        for listener in self._listeners:
            listener(self.step)

    def before_callbacks(self, trainer: Any, event: str) -> None:
        if event == "on_train_batch_start":
            self.received()

    def after_callbacks(self, trainer: Any, event: str) -> None:
        if event == "on_train_epoch_start":
            self.asked()
        elif event == "on_train_batch_end":
            self.finished()

    def preprocess_batch(self, trainer: Any, plain: Plain, batch: Any) -> Any:
        start, self.step.images = time.perf_counter(), len(batch["img"])
        batch = plain(batch)
        self.step.transfer = time.perf_counter() - start
        return batch

    def optimizer_step(self, trainer: Any, plain: Plain) -> Any:
        with device.Span(trainer.device) as self.step.optimizer:
            return plain()

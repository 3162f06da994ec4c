"""Keeps the optimizer's rhythm across a stop. The loop counts batches in a local variable, which starts anew."""

from typing import Any

from yolotune.training.trainer import Hook, Plain


class Accumulation(Hook):
    """Until the first step of a run that goes on, it lengthens `accumulate` by the batches that the loop has missed."""

    def __init__(self, last_step: int = -1) -> None:
        self.last_step, self._batch = last_step, -1
        self._missed, self._added = last_step + 1, 0

    def _start_anew(self) -> None:
        self.last_step, self._missed = -1, 0

    def _take_back(self, trainer: Any) -> None:
        if self._added:
            trainer.accumulate, self._added = trainer.accumulate - self._added, 0

    def get_dataloader(self, trainer: Any, plain: Plain, path: Any, batch: int, rank: int, mode: str) -> Any:
        if self._added:  # Ultralytics has halved the batch in the middle of a step
            self._added = 0
            self._start_anew()
        return plain(path, batch, rank, mode)

    def handle_nan_recovery(self, trainer: Any, plain: Plain) -> Any:
        if recovered := plain():
            self._start_anew()
        return recovered

    def before_callbacks(self, trainer: Any, event: str) -> None:
        self._take_back(trainer)
        if event == "on_train_epoch_start":
            self._batch = trainer.epoch * len(trainer.train_loader) - 1
        self._batch += event == "on_train_batch_start"

    def preprocess_batch(self, trainer: Any, plain: Plain, batch: Any) -> Any:
        if self._missed and not self._added:
            trainer.accumulate, self._added = trainer.accumulate + self._missed, self._missed
        return plain(batch)

    def optimizer_step(self, trainer: Any, plain: Plain) -> Any:
        self._take_back(trainer)
        self.last_step, self._missed = self._batch, 0
        return plain()

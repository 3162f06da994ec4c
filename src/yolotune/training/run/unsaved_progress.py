"""Tracks what a real run would lose if it ended now, and how to restart it after a failed CUDA graph capture."""

from pathlib import Path
from typing import Any

from yolotune.domain.errors import WITHOUT, CaptureError
from yolotune.training.accelerations.state import workspace
from yolotune.training.trainer import Hook


class UnsavedProgress(Hook):
    dispensable = True

    def __init__(self, same_command: bool = False) -> None:
        self._same_command = same_command
        """Whether the run keeps its state, and so needs no other arguments to go on."""
        self._again: dict[str, str] = {}
        self._losing = "Nothing had been trained yet."

    def before_callbacks(self, trainer: Any, event: str) -> None:
        if event == "on_train_start" and not trainer.resume:  # or a new start would take a second folder
            self._again = {"save_dir": str(Path(trainer.save_dir).absolute())}
        elif event == "on_train_epoch_start" and trainer.epoch > trainer.start_epoch and trainer.args.save:
            workspace.of(trainer).unsaved_steps, self._again = 0, {"resume": str(trainer.last)}
        elif event == "on_train_batch_end":
            workspace.of(trainer).unsaved_steps += 1
        if event.startswith("on_train_batch"):
            self._losing = f"The last {workspace.of(trainer).unsaved_steps} steps are not in a checkpoint."

    def error(self, failure: Exception) -> CaptureError:
        again = {} if self._same_command else self._again
        said, words = str(failure).strip().partition("\n")[0], (f"{key}={value}" for key, value in again.items())
        return CaptureError(
            f"CUDA could not capture a graph, and cannot be used again in this process: {said} {self._losing}",
            f"Start it again with {WITHOUT}=graph in the environment{' and ' * bool(again)}{' '.join(words)}.",
            again,
        )

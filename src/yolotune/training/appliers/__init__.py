"""The code that applies each knob and reads it back."""

import abc
import contextlib
from collections.abc import Sequence
from typing import Any

from yolotune.domain.settings import Settings
from yolotune.training.accelerations.guard import Guard
from yolotune.training.trainer import Hook


class Applier(Hook, abc.ABC):
    """Applies one knob, through `change_process` or any hook point, unless Ultralytics' own argument does that."""

    always = False
    """True if the knob is applied and read back even at its default, which Ultralytics may change."""

    def __init__(self, settings: Settings, cores: Sequence[int], guard: Guard) -> None:
        self.settings, self.cores, self.guard = settings, cores, guard

    def is_needed(self, baseline: Settings) -> bool:
        """Return False to leave the knob to the user's code, where the plan does not change it from the baseline."""
        return True

    def change_process(self, undo: contextlib.ExitStack) -> None:
        """Change the process before the trainer is built. Whatever is pushed on `undo` runs after training."""

    def loader_options(self, mode: str) -> dict[str, Any]:
        """Return the DataLoader options that this knob sets."""
        return {}

    @abc.abstractmethod
    def read_back(self, trainer: Any) -> Any:
        """Return the value in effect, read from the running process and not from the settings."""

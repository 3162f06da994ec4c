"""The code behind each knob."""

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
    """It is applied and read back even at its default, which Ultralytics may not keep."""

    def __init__(self, settings: Settings, cores: Sequence[int], guard: Guard) -> None:
        self.settings, self.cores, self.guard = settings, cores, guard

    def change_process(self, undo: contextlib.ExitStack) -> None:
        """Runs before the trainer is built. Whatever is pushed on `undo` runs after training."""

    def loader_options(self, mode: str) -> dict[str, Any]:
        """Those of torch's DataLoader that it sets."""
        return {}

    @abc.abstractmethod
    def read_back(self, trainer: Any) -> Any:
        """The value that is in effect, from the process itself and never from the settings."""

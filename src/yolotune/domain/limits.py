"""Names what limits a training, from where its time goes. A sweep and `explain` both go by this."""

from dataclasses import dataclass
from typing import Literal

Limit = Literal["loader", "device", "launches", "storage", "validation", "checkpoint"]
# Guessed thresholds. Those of the GPU have been checked only against a simulated driver.
GPU_BUSY, GPU_IDLE, GPU_UNUSED = 80, 60, 5  # percent
_WAITS_FOR_DATA, _MOSTLY = 0.15, 0.5  # shares of the time


def loading_threshold(overlaps: bool) -> float:
    """Return the share of time above which waiting for data is the limit.

    Loading `overlaps` the step if there are workers or a GPU. Otherwise the limit is whichever takes longer.
    """
    return _WAITS_FOR_DATA if overlaps else _MOSTLY


@dataclass(frozen=True)
class TimeSpent:
    """Seconds in each part of training, or shares of its time."""

    waiting: float
    steps: float
    validation: float
    checkpoint: float
    overlaps: bool
    gpu_percent: float | None = None
    """The GPU's utilisation during the steps."""

    @property
    def limit(self) -> Limit:
        training, busy = self.waiting + self.steps, self.gpu_percent or 0
        if max(self.validation, self.checkpoint) > training:
            return "validation" if self.validation >= self.checkpoint else "checkpoint"
        if busy < GPU_BUSY and self.waiting > loading_threshold(self.overlaps) * training:
            return "loader"
        return "launches" if GPU_UNUSED < busy < GPU_IDLE else "device"

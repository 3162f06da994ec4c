"""Warns, once, when memory grows so steadily that the run would not reach its last epoch."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import psutil

from yolotune.domain.growth import steady_growth
from yolotune.domain.units import size
from yolotune.probe.cgroup import Cgroups
from yolotune.probe.memory import private_bytes, probe_memory
from yolotune.training import device
from yolotune.training.trainer import Hook


def _readings(trainer: Any) -> Iterator[tuple[str, int, int]]:
    """Yield each kind of memory's name, the bytes that the run holds, and the bytes still free."""
    own = psutil.Process()
    yield (
        "RAM",
        private_bytes([own, *own.children(recursive=True)]),
        probe_memory(Cgroups(), os.environ).available_bytes,
    )
    if on_the_gpu := device.held_and_free(trainer.device):
        yield "GPU memory", *on_the_gpu


class LeakWarning(Hook):
    dispensable = True

    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn, self._warned = warn, False
        self._held: dict[str, list[int]] = defaultdict(list)

    def before_callbacks(self, trainer: Any, event: str) -> None:
        # Caches and queues fill in the first epoch, so the first reading comes after it.
        if event != "on_train_epoch_start" or self._warned or trainer.epoch == trainer.start_epoch:
            return
        for name, held, free in _readings(trainer):
            self._held[name].append(held)
            growth = steady_growth(self._held[name])
            if growth and not self._warned and (last := trainer.epoch + int(free / growth) + 1) <= trainer.epochs:
                self._warned = True
                self._warn(
                    f"{name} use grows by {size(growth)} an epoch, and {size(free)} is left. At this rate the run "
                    f"ends in about epoch {last} of {trainer.epochs}. Look for a callback or a dataset that keeps "
                    "tensors or images. Stopping it and resuming it frees the memory."
                )

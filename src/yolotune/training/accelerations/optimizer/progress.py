"""Keeps the epoch's running losses on the device, and reads them for the progress bar at most twice a second."""

import time
from typing import Any

import torch

from yolotune.training.compat import optimizers

READ_EVERY = 0.5  # seconds


def _tensors(losses: Any) -> list[Any]:
    """Return the losses as a list. Newer releases keep them in a dict, and older ones in one tensor."""
    return list(losses.values()) if isinstance(losses, dict) else [losses]


class Progress:
    """Manages `trainer.tloss`. The loop prints it after each step, which waits for the device once for each loss.

    So during a step it holds the values that were last read. Whenever a callback runs, it holds the true ones.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._holding = trainer, False
        self._means: Any = None
        self._shown: Any = None
        self._steps, self._read_at = 0, -float("inf")

    def take_over(self) -> None:
        """Set `tloss` to None, so that the loop stores this step's losses there and computes no mean."""
        if optimizers.has_stock_loop(self._trainer) and not self._holding:
            self._means, self._trainer.tloss, self._holding = self._trainer.tloss, None, True
            self._steps = 1 if self._means is None else self._steps + 1

    def add_step(self) -> None:
        if not self._holding:
            return
        losses = self._trainer.tloss
        if self._means is not None:
            earlier = {name: self._means[name] for name in losses} if isinstance(losses, dict) else self._means
            means = torch._foreach_add(_tensors(losses), _tensors(earlier), alpha=self._steps - 1)
            torch._foreach_div_(means, self._steps)
            losses = dict(zip(losses, means, strict=True)) if isinstance(losses, dict) else means[0]
        self._means = losses
        stays_on_screen = self._steps == len(self._trainer.train_loader)
        if self._shown is None or stays_on_screen or time.monotonic() - self._read_at >= READ_EVERY:
            self._shown, self._read_at = self._read(), time.monotonic()
        self._trainer.tloss = self._shown

    def _read(self) -> Any:
        values = torch.stack(_tensors(self._means)).detach().float().cpu()
        if isinstance(self._means, dict):
            return dict(zip(self._means, values.tolist(), strict=True))
        return values[0].numpy() if values.numel() > 1 else values[0]

    def hand_back(self) -> None:
        if self._holding:
            self._trainer.tloss, self._holding = self._means, False

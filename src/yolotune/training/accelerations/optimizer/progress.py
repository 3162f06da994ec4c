"""The epoch's running losses, kept on the device and read for the progress bar at most twice a second."""

import time
from typing import Any

import torch

from yolotune.training.compat import optimizers

READ_EVERY = 0.5  # seconds


def _tensors(losses: Any) -> list[Any]:
    """Newer releases keep a dict of losses, and older ones a tensor."""
    return list(losses.values()) if isinstance(losses, dict) else [losses]


class Progress:
    """The loop prints `trainer.tloss` after each step, which waits for the device once for each loss.

    So during a step that attribute holds the values last read, and it holds the true ones whenever a callback runs.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._holding = trainer, False
        self._means: Any = None
        self._shown: Any = None
        self._steps, self._read_at = 0, -float("inf")

    def take_over(self) -> None:
        """With no running losses, the loop puts this step's there and computes nothing."""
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

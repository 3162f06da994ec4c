"""Memory that the trainer shares with its loaders' workers, whether they are forked or spawned."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch


class SharedBytes:
    def __init__(self, count: int) -> None:
        self._tensor = torch.zeros(count, dtype=torch.uint8).share_memory_()
        self.values = self._tensor.numpy()

    def __getstate__(self) -> Any:
        return {"_tensor": self._tensor}

    def __setstate__(self, state: Any) -> None:
        self._tensor = state["_tensor"]
        self.values = self._tensor.numpy()


class Switch:
    """Turns an acceleration on or off in workers that are already running. It starts off."""

    def __init__(self) -> None:
        self._shared = SharedBytes(1)

    @property
    def on(self) -> bool:
        return bool(self._shared.values[0])

    def turn(self, on: bool) -> None:
        self._shared.values[0] = on

    @contextlib.contextmanager
    def turned(self, on: bool) -> Iterator[None]:
        before = self.on
        self.turn(on)
        try:
            yield
        finally:
            self.turn(before)

"""Starts spawned loader workers side by side.

torch starts them in a loop, and each start blocks until that worker has imported torch and read its dataset.
"""

import multiprocessing
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing.reduction import ForkingPickler
from typing import Any

from yolotune.training.compat import environment, loaders
from yolotune.training.trainer import Hook, Plain

_PICKLING = threading.Lock()  # pickling a tensor moves it to shared memory, which two threads must not do at once


class _Task:
    """A worker's function and arguments. They arrive as bytes, so that the pipe is read before torch is imported."""

    def __init__(self, target: Callable[..., Any], args: tuple[Any, ...]) -> None:
        self._call = target, args

    def __reduce__(self) -> tuple[Any, ...]:
        with _PICKLING:
            return ForkingPickler.loads, (bytes(ForkingPickler.dumps(self._call)),)


def _carry_out(call: tuple[Callable[..., Any], tuple[Any, ...]]) -> None:
    target, args = call
    target(*args)


class _Starting:
    """A process that starts in the background. Its `pid` waits for that, and raises what starting raised."""

    _started: "Future[None]"

    def __init__(self, process: Any) -> None:
        self._process = process

    def start(self) -> None:
        self._process.daemon = True
        threads = ThreadPoolExecutor(1)
        self._started = threads.submit(self._process.start)
        threads.shutdown(wait=False)

    def is_alive(self) -> bool:
        return not self._started.exception() and self._process.is_alive()

    def join(self, timeout: float | None = None) -> None:
        if not self._started.exception():
            self._process.join(timeout)

    def __getattr__(self, name: str) -> Any:
        if name == "pid":  # torch asks for it once all have been started
            self._started.result()
        return getattr(self._process, name)


def side_by_side(method: str) -> Any:
    """A multiprocessing context for a DataLoader."""
    plain: Any = multiprocessing.get_context(method)

    class Context(type(plain)):  # type: ignore[misc]
        def Process(self, target: Callable[..., Any], args: tuple[Any, ...]) -> _Starting:
            return _Starting(plain.Process(target=_carry_out, args=(_Task(target, args),)))

    return Context()


class SideBySide(Hook):
    def get_dataloader(self, trainer: Any, plain: Plain, path: Any, batch: int, rank: int, mode: str) -> Any:
        chosen = os.environ.get("YOLOTUNE_START_METHOD") or multiprocessing.get_start_method(allow_none=True)
        method = chosen or multiprocessing.get_all_start_methods()[0]
        if method == "fork" or not environment.has_all(loaders.NEEDS):
            return plain(path, batch, rank, mode)
        with loaders.options(multiprocessing_context=side_by_side(method)):
            return plain(path, batch, rank, mode)

"""Pauses a loader's workers between images, so that they use no core while something else is timed."""

import contextlib
import multiprocessing
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

_PERIOD = 0.02


class Closing(Exception):
    """Ends a worker's batch early. Its loader is being closed, and never sees this."""


class WorkerPause:
    """Pauses and resumes workers through files in a folder, which both forked and spawned workers can see."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder, self._shut, self._closing = folder, folder / "shut", folder / "closing"
        self._arrived, self._is_shut = False, False

    def pass_through(self) -> None:
        """Wait while the gate is shut. A worker calls this before each image."""
        if not self._arrived:
            self._arrived = True
            (self._folder / str(os.getpid())).touch()
        while self._shut.exists():
            parent = multiprocessing.parent_process()
            if self._closing.exists() or not (parent and parent.is_alive()):
                raise Closing
            time.sleep(_PERIOD)

    def await_all(self, workers: Sequence[Any]) -> None:
        """Wait until every live worker has reached the gate. Spawned workers come up seconds apart."""
        while any(not (self._folder / str(worker.pid)).exists() and worker.is_alive() for worker in workers):
            time.sleep(_PERIOD)

    def shut(self) -> None:
        self._is_shut = True
        self._shut.touch()

    def open(self) -> None:
        if self._is_shut:
            self._is_shut = False
            self._shut.unlink()

    @contextlib.contextmanager
    def closing(self) -> Iterator[None]:
        self._closing.touch()
        self.shut()
        yield
        self.open()
        self._closing.unlink()

"""Writes a run's files in the background, so that a kill at any moment leaves them whole and in step."""

import contextlib
import os
import shutil
import tempfile
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from yolotune.training.seams import shadowed

STATE_WRITE = "_yolotune_state_write"
"""On a trainer that keeps its state: the latest write of it. An epoch's other files appear only after that."""
HELD_ROW = "_yolotune_held_row"
"""On such a trainer: a `Row` that waits for whoever writes the checkpoint."""
_UNFINISHED = ".yolotune-saving"
_TRIES, _PAUSE = 50, 0.1
_WRITES: "weakref.WeakSet[Future[None]]" = weakref.WeakSet()


def wait_for_writes() -> None:
    for write in list(_WRITES):
        write.exception()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=wait_for_writes)  # a worker that is forked in a write would inherit its locks


def in_the_background(write: Callable[..., None], *args: Any) -> "Future[None]":
    threads = ThreadPoolExecutor(1)
    _WRITES.add(writing := threads.submit(write, *args))
    threads.shutdown(wait=False)
    return writing


def wait_for_the_state(trainer: Any) -> None:
    if writing := getattr(trainer, STATE_WRITE, None):
        writing.exception()


def own_folder(parent: Path) -> "tempfile.TemporaryDirectory[str]":
    """Return a folder for files that are to be renamed into `parent`."""
    return tempfile.TemporaryDirectory(dir=parent, prefix=_UNFINISHED, ignore_cleanup_errors=True)


def remove_leftovers(parent: Path) -> None:
    for left_by_a_kill in parent.glob(f"{_UNFINISHED}*"):
        shutil.rmtree(left_by_a_kill, ignore_errors=True)


def put_in_place(file: Path, target: Path) -> None:
    """Rename a file from an `own_folder`."""
    target = target.resolve()
    if target.parent != file.parent.parent.resolve():  # a link, perhaps to another disk
        file = Path(shutil.move(file, target.with_name(f"{_UNFINISHED}-{target.name}")))
    for _ in range(_TRIES):
        with contextlib.suppress(PermissionError):  # Windows replaces no file that is open
            file.replace(target)
            return
        time.sleep(_PAUSE)
    shutil.copyfile(file, target)  # as plain Ultralytics would, and better than ending the run


def write_whole(target: Path, write: Callable[[Path], object]) -> None:
    """Have `write` make a file elsewhere, and give it the target's place once it is on the disk."""
    with own_folder(target.parent) as folder:
        write(file := Path(folder, target.name))
        with file.open("r+b") as written:
            os.fsync(written.fileno())
        put_in_place(file, target)


@dataclass
class Row:
    """The epoch's line of results.csv, held back until the epoch is saved. A kill then leaves both or neither."""

    csv: Path
    whole: bytes
    line: bytes = b""

    @classmethod
    def as_it_is(cls, csv: Path) -> "Row":
        return cls(csv, csv.read_bytes() if csv.exists() else b"")

    @classmethod
    def taken_from(cls, trainer: Any) -> "Row":
        """Take over the trainer's held row, or else cut its last line from the file."""
        if held := vars(trainer).pop(HELD_ROW, None):
            return cast(Row, held)
        row = cls.as_it_is(trainer.csv)
        if len(lines := row.whole.splitlines(keepends=True)) > 2:  # before the first checkpoint nothing can be resumed
            row.line = lines[-1]
            os.truncate(row.csv, len(row.whole) - len(row.line))
        return row

    @classmethod
    def made_aside(cls, trainer: Any, save_metrics: Callable[[], None]) -> "Row":
        """Have the trainer add its line to a copy of the file."""
        before = cls.as_it_is(trainer.csv)
        with tempfile.TemporaryDirectory() as folder, shadowed(trainer, "csv", Path(folder, before.csv.name)):
            if before.whole:
                trainer.csv.write_bytes(before.whole)
            save_metrics()
            whole = trainer.csv.read_bytes()
        return cls(before.csv, whole, whole[len(before.whole) :])

    def put_back(self) -> None:
        if self.line:
            with self.csv.open("ab") as file:
                file.write(self.line)
            self.line = b""

"""Provides the lock that means "in use". It is held on a folder, and is released however its process ends."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path


class InUse(OSError):
    def __init__(self) -> None:
        super().__init__("a job is using it")


if sys.platform == "win32":
    import sqlite3
    import tempfile

    from yolotune.domain import records

    @contextlib.contextmanager
    def _locked(folder: Path, alone: bool) -> Iterator[None]:
        """Lock an empty SQLite database in place of the folder, because Windows cannot lock a folder."""
        name = f"yolotune-{records.digest(os.path.normcase(os.path.realpath(folder)))}.lock"
        file = Path(tempfile.gettempdir(), name)
        with contextlib.closing(sqlite3.connect(file, 0 if alone else 3600, check_same_thread=False)) as db:
            try:
                db.execute("BEGIN EXCLUSIVE" if alone else "BEGIN")
                db.execute("SELECT * FROM sqlite_master").fetchall()
            except sqlite3.OperationalError:
                raise InUse from None
            yield

else:
    import fcntl

    _held: set[int] = set()

    def _close_inherited_locks() -> None:
        # A forked loader worker may outlive its run, and must not keep the folder locked.
        while _held:
            os.close(_held.pop())

    os.register_at_fork(after_in_child=_close_inherited_locks)

    @contextlib.contextmanager
    def _locked(folder: Path, alone: bool) -> Iterator[None]:
        descriptor, owner = os.open(folder, os.O_RDONLY), os.getpid()
        _held.add(descriptor)
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB if alone else fcntl.LOCK_SH)
            except BlockingIOError:
                raise InUse from None
            except OSError:  # some network file systems have no such lock
                pass
            if not os.path.samestat(os.fstat(descriptor), folder.stat()):
                raise FileNotFoundError(folder)
            yield
        finally:
            if os.getpid() == owner:
                _held.discard(descriptor)
                os.close(descriptor)


@contextlib.contextmanager
def using(folder: Path, create: bool = False) -> Iterator[None]:
    """Hold a shared lock on the folder. Any number of jobs may hold one at once.

    This waits for a job that has claimed the folder, and that job may delete it.
    """
    with contextlib.ExitStack() as held:
        while True:
            if create:
                folder.mkdir(parents=True, exist_ok=True, mode=0o700)
            try:
                held.enter_context(_locked(folder, alone=False))
                break
            except FileNotFoundError:
                if not create:
                    raise
        yield


def claimed(folder: Path) -> contextlib.AbstractContextManager[None]:
    """Lock the folder exclusively, to change or delete it. Raise `InUse` at once if anyone else holds a lock on it."""
    return _locked(folder, alone=True)


def is_in_use(folder: Path) -> bool:
    try:
        with claimed(folder):
            return False
    except OSError as error:
        return isinstance(error, InUse)

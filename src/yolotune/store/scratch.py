"""Provides scratch folders, and the locks that keep two sweeps from timing one device at once."""

import contextlib
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from yolotune.domain.errors import YolotuneError
from yolotune.store import locks

_PREFIX = "yolotune-run-"
_READY = "locked"
_DAY = 24 * 3600  # seconds after which a folder that was never locked counts as abandoned


def clear_abandoned(home: str | None = None) -> None:
    """Delete the scratch folders that killed processes left behind."""
    with contextlib.suppress(OSError):
        for folder in Path(home or tempfile.gettempdir()).glob(_PREFIX + "*"):
            with contextlib.suppress(OSError):  # it is in use, or another user's
                is_settled = (folder / _READY).exists() or time.time() - folder.stat().st_mtime > _DAY
                if is_settled and not folder.is_symlink():
                    with locks.claimed(folder):
                        shutil.rmtree(folder)


@contextlib.contextmanager
def scratch_folder(home: str | None = None) -> Iterator[Path]:
    try:
        clear_abandoned(home)
        folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=home)).resolve()
    except OSError as error:
        raise YolotuneError(f"Cannot make a scratch folder: {error}.", "Point TMPDIR at a disk with room.") from None
    owner = os.getpid()
    try:
        with locks.using(folder):
            (folder / _READY).touch()
            yield folder
    finally:
        if os.getpid() == owner:  # a forked child that exits through here must not delete it
            shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def device_locks(names: list[str], say: Callable[[str], None]) -> Iterator[None]:
    """Lock these devices for the block, waiting for any other sweep of them to end."""
    from filelock import FileLock, Timeout

    # Slurm and pytest give each job its own TMPDIR, so the locks go in /tmp.
    folder = Path("/tmp") if os.access("/tmp", os.W_OK) else Path(tempfile.gettempdir())
    with contextlib.ExitStack() as held:
        for name in sorted(names):
            lock = FileLock(folder / f"yolotune-{name}.lock", mode=0o666)
            try:
                held.enter_context(lock.acquire(timeout=0))
            except Timeout:
                say("Another sweep is timing this device. Waiting for it to end.")
                held.enter_context(lock.acquire())
            except OSError as error:
                say(f"Cannot tell whether another sweep is running: {error}.")
        yield

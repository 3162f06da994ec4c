"""A sweep's scratch folder, and the locks that keep two sweeps off one device."""

import contextlib
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from yolotune.domain.errors import YolotuneError

_PREFIX = "yolotune-run-"


def _clear_abandoned(home: str) -> None:
    """A live sweep holds its folder's lock, and the kernel frees the lock however the sweep dies."""
    for folder in Path(home).glob(_PREFIX + "*"):
        with contextlib.suppress(OSError):  # Timeout is one, and so is another user's folder
            if not folder.is_symlink() and ((folder / "ready").exists() or time.time() - folder.stat().st_mtime > 60):
                with FileLock(folder / "lock", timeout=0):
                    pass
                shutil.rmtree(folder)


@contextlib.contextmanager
def scratch_folder(home: str | None = None) -> Iterator[Path]:
    try:
        _clear_abandoned(home or tempfile.gettempdir())
        folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=home)).resolve()
    except OSError as error:
        raise YolotuneError(f"Cannot make a scratch folder: {error}.", "Point TMPDIR at a disk with room.") from None
    try:
        with FileLock(folder / "lock"):
            (folder / "ready").touch()
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def device_locks(names: list[str], say: Callable[[str], None]) -> Iterator[None]:
    """Wait for any other sweep of these devices. Slurm and pytest give each job its own TMPDIR, so /tmp is used."""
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

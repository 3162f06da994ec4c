"""Reports the progress and the outcome of staging a dataset."""

import contextlib
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from yolotune.domain.messages import STDERR
from yolotune.domain.units import duration, size

if TYPE_CHECKING:
    from yolotune.dataset.staging.stage import Staged


@contextlib.contextmanager
def staging_progress() -> Iterator[Callable[[int, int], None]]:
    """Yield a progress callback. It rewrites one line on a terminal, and prints a line every ten seconds in a log."""
    live, start = STDERR.isatty(), time.monotonic()
    shown = start

    def show(done: int, total: int) -> None:
        nonlocal shown
        if (now := time.monotonic()) - shown >= (0.2 if live else 10):
            shown, left = now, duration((now - start) / done * (total - done))
            print(
                f"{done} of {total} images, about {left} left   ",
                end="\r" if live else "\n",
                file=STDERR,
                flush=True,
            )

    try:
        yield show
    finally:
        if live:
            print(" " * 60, end="\r", file=STDERR)


def staging_summary(staged: "Staged", out: Path) -> str:
    summary = (
        f"Staged {staged.images} images ({size(staged.bytes)}) in {duration(staged.seconds)}: "
        f"{staged.written} written, {staged.images - staged.written} up to date."
    )
    if staged.unreadable:
        summary += f" {staged.unreadable} could not be read; see {out / 'unreadable.txt'}."
    if staged.set_aside:
        summary += f" {staged.set_aside} files had been changed in the copy, and are kept in {staged.set_aside_in}."
    return summary

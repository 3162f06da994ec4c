"""Progress and summary of staging."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from yolotune.domain.units import duration, size


@contextlib.contextmanager
def staging_progress() -> Iterator[Callable[[int, int], None]]:
    """One line that rewrites itself on a terminal, and a line every ten seconds in a log."""
    live, start = sys.stderr.isatty(), time.monotonic()
    shown = start

    def show(done: int, total: int) -> None:
        nonlocal shown
        if (now := time.monotonic()) - shown >= (0.2 if live else 10):
            shown, left = now, duration((now - start) / done * (total - done))
            print(
                f"{done} of {total} images, about {left} left   ",
                end="\r" if live else "\n",
                file=sys.stderr,
                flush=True,
            )

    try:
        yield show
    finally:
        if live:
            print(" " * 60, end="\r", file=sys.stderr)


def staging_summary(images: int, written: int, count: int, seconds: float, unreadable: int, out: Path) -> str:
    summary = (
        f"Staged {images} images ({size(count)}) in {duration(seconds)}: {written} written, "
        f"{images - written} up to date."
    )
    return summary + f" {unreadable} could not be read; see {out / 'unreadable.txt'}" * bool(unreadable)

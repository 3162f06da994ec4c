"""Spares the garbage collector work that would find nothing."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Keep the collector from going over all objects again and again, while the block makes many new ones."""
    thresholds = gc.get_threshold()
    gc.set_threshold(0)  # Ultralytics would undo `gc.disable`
    try:
        yield
    finally:
        if thresholds[0]:  # or another thread has paused it, and will resume it
            gc.set_threshold(*thresholds)


@contextlib.contextmanager
def frozen() -> Iterator[None]:
    """Keep the garbage collector of a worker that is forked in the block from touching, and so copying, anything."""
    is_ours = not gc.get_freeze_count()
    if is_ours:
        gc.freeze()
    try:
        yield
    finally:
        if is_ours:
            gc.unfreeze()

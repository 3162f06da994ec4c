"""Replaces the `yolo train` command that `model.tune()` runs for each of its trainings."""

import contextlib
import subprocess
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from yolotune.training.seams import diverted

_LAUNCHERS = ("ultralytics.engine.tuner", "ultralytics.engine.trainer")
_ONLY_FOR_THE_TUNER = ("space", "use_ray", "iterations", "mongodb_uri", "mongodb_db", "mongodb_collection")


def training_arguments(args: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in args.items() if key not in _ONLY_FOR_THE_TUNER}


@contextlib.contextmanager
def trainings_through(command: Sequence[str]) -> Iterator[None]:
    """Make the tuner run `command` in place of `yolo`, with the same arguments, inside the block."""

    def run(plain: Any, args: Any, *more: Any, **options: Any) -> Any:
        caller = sys._getframe(2).f_globals.get("__name__")
        if caller in _LAUNCHERS and "train" in args[:4]:
            args = [*command, *args[args.index("train") :]]
        return plain(args, *more, **options)

    with diverted(subprocess, "run", run):
        yield

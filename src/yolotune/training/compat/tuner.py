"""`model.tune()` runs each trial as a `yolo train` command. This has it run another in its place."""

import contextlib
import importlib
import subprocess
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any

from yolotune.training.compat import replaced

_LAUNCHERS = ("ultralytics.engine.tuner", "ultralytics.engine.trainer")
_ONLY_FOR_THE_TUNER = ("space", "use_ray", "iterations", "mongodb_uri", "mongodb_db", "mongodb_collection")


def trial_arguments(args: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in args.items() if key not in _ONLY_FOR_THE_TUNER}


@contextlib.contextmanager
def trials_through(command: Sequence[str]) -> Iterator[None]:
    """The command gets the words that follow `yolo`."""

    def run(words: Sequence[str], **options: Any) -> Any:
        if "train" in words[:4]:
            words = [*command, *words[words.index("train") :]]
        return subprocess.run(words, **options)

    with contextlib.ExitStack() as held:
        for module in map(importlib.import_module, _LAUNCHERS):
            if hasattr(module, "subprocess"):
                held.enter_context(replaced(module, "subprocess", SimpleNamespace(**vars(subprocess) | {"run": run})))
        yield

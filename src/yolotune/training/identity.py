"""Marks a run's folder with what started it, and with whether it is still training."""

import contextlib
import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil

from yolotune import storage
from yolotune.domain.errors import YolotuneError
from yolotune.domain.result import RUN_RECORD, RunRecord
from yolotune.inputs.installed import default_args
from yolotune.training.trainer import Hook, Plain

# What a resumed run may change. Any other argument that comes with `resume=True` says which run is meant.
ADJUSTABLE = (
    "device", "workers", "batch", "cache", "channels_last", "close_mosaic", "freeze", "patience", "plots",
    "save_period", "time", "val", "augmentations",
)  # fmt: skip
_LIVE = ".yolotune-training"
_CHANGED_BY_TRAINING = ("model", "resume", "save_dir", "cfg")


def fingerprint(args: dict[str, Any], keys: tuple[str, ...]) -> str:
    """Of a trainer's arguments, which every checkpoint carries. It tells whether a checkpoint is of a record's run."""
    changing = {*_CHANGED_BY_TRAINING, "batch", *["epochs"] * bool(args.get("time"))}
    return storage.digest({key: str(args.get(key)) for key in keys if key not in changing})


def _process(pid: int) -> list[float]:
    return [pid, psutil.Process(pid).create_time()]


def is_training(folder: Path) -> bool:
    """Whether a process on this machine is writing that run."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, psutil.Error):
        owner = json.loads((folder / _LIVE).read_bytes())
        return bool(owner == _process(owner[0])) and psutil.Process(owner[0]).status() != psutil.STATUS_ZOMBIE
    return False


class Identity(Hook):
    def __init__(self, record: RunRecord | None, args: dict[str, Any], held: contextlib.ExitStack) -> None:
        self._record, self._args, self._held = record, args, held

    def check_resume(self, trainer: Any, plain: Plain, overrides: Any) -> None:
        """Older releases would go back to the checkpoint's folder, data, workers and cache, and ignore `save_dir`."""
        plain(overrides)
        for key in self._args.keys() & {"save_dir", *((*ADJUSTABLE, "data") if trainer.resume else ())}:
            setattr(trainer.args, key, self._args[key])

    def save_model(self, trainer: Any, plain: Plain) -> Any:
        """Before each checkpoint, so that no checkpoint is without its record."""
        if self._record:
            folder, keys = Path(trainer.save_dir), tuple(sorted(vars(trainer.args).keys() & default_args().keys()))
            record = replace(self._record, keys=keys, trained_as=fingerprint(vars(trainer.args), keys))
            with contextlib.suppress(YolotuneError):  # the checkpoint matters more
                if not is_training(folder):
                    storage.write_atomically(folder / _LIVE, json.dumps(_process(os.getpid())))
                    self._held.callback((folder / _LIVE).unlink, missing_ok=True)
                if record != self._record:
                    storage.write_atomically(folder / RUN_RECORD, storage.to_json(record))
            self._record = record
        return plain()

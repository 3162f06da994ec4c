"""Records in a run's folder what started it, and locks the folder and the data while it trains."""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from yolotune.domain.errors import InputError, YolotuneError
from yolotune.domain.limits import TimeSpent
from yolotune.domain.shell import printable
from yolotune.inputs.installed import default_args
from yolotune.knobs import BY_NAME
from yolotune.store import locks, staged_copies
from yolotune.store.run_record import RUN_RECORD, RunRecord, fingerprint, write_record
from yolotune.training.trainer import Hook, Plain

# What a resumed run may change. Any other argument that comes with `resume=True` says which run is meant.
ADJUSTABLE = (
    "device", "workers", "batch", "cache", "channels_last", "close_mosaic", "freeze", "patience", "plots",
    "save_period", "time", "val", "augmentations",
)  # fmt: skip


def _mark_changes(trainer: Any, record: RunRecord) -> None:
    """Note in `args.yaml` and in the checkpoints' model the settings that were changed and that alter training.

    They are a comment and a plain attribute, since Ultralytics rejects unknown arguments when it reads them again.
    """
    altering = (name for name in record.changed if name in BY_NAME and BY_NAME[name].level == "settings")
    if changed := {name: record.changed[name].get("to") for name in altering}:
        if trainer.ema:
            trainer.ema.ema.yolotune = changed
        listed = ", ".join(f"{name}={value}" for name, value in changed.items())
        with contextlib.suppress(OSError), Path(trainer.save_dir, "args.yaml").open("a", encoding="utf-8") as file:
            file.write(f"# yolotune trained this run with {printable(listed)}: see {RUN_RECORD}\n")


class RunRecorder(Hook):
    """Locks the run's folder and writes its record, on rank 0.

    `turned_off` returns the accelerations that have fallen back to plain Ultralytics.
    """

    dispensable = True

    def __init__(
        self,
        record: RunRecord | None,
        held: contextlib.ExitStack,
        turned_off: Callable[[], dict[str, str]],
        started: Callable[[Path], None] | None,
        time_spent: Callable[[Any], TimeSpent | None],
    ) -> None:
        self._record, self._held, self._turned_off, self._started = record, held, turned_off, started
        self._time_spent = time_spent
        self._written: RunRecord | None = None

    def check_resume(self, trainer: Any, plain: Plain, overrides: Any) -> None:
        """Lock a resumed run's folder before the trainer writes anything in it."""
        plain(overrides)
        if (
            trainer.args.resume
            and (
                folder := Path(getattr(trainer.args, "save_dir", None) or Path(trainer.args.resume).parents[1])
            ).is_dir()
        ):
            try:
                self._held.enter_context(locks.claimed(folder))
            except locks.InUse:
                raise InputError(f"The run in {folder} is still training.", "Wait for it, or stop it first.") from None

    def created(self, trainer: Any) -> None:
        with contextlib.suppress(locks.InUse):  # by this run, or by another that the user has sent to the same folder
            self._held.enter_context(locks.claimed(Path(trainer.save_dir)))
        if self._started:
            self._started(Path(trainer.save_dir))

    def _write(self, trainer: Any) -> None:
        if self._record:
            keys = tuple(sorted(vars(trainer.args).keys() & default_args().keys()))
            trained_as = fingerprint(vars(trainer.args), keys)
            still_off = self._record.turned_off if self._record.identity else {}
            record = replace(self._record, keys=keys, trained_as=trained_as, turned_off=still_off | self._turned_off())
            with contextlib.suppress(YolotuneError):  # the checkpoint matters more
                if record != self._written:
                    write_record(Path(trainer.save_dir), record)
                    self._written = record

    # Write the record first, so that no checkpoint is without one.
    def save_model(self, trainer: Any, plain: Plain) -> Any:
        self._write(trainer)
        return plain()

    def after_callbacks(self, trainer: Any, event: str) -> None:
        if event == "on_fit_epoch_end" and self._record:  # also if the user's own saving has bypassed ours
            self._record = replace(self._record, time=self._time_spent(trainer))
            self._write(trainer)
        elif event == "on_train_start" and self._record:
            _mark_changes(trainer, self._record)


class KeepResumeArguments(Hook):
    """Keeps our arguments on resume.

    Older releases restore the checkpoint's folder, data, workers and cache instead.
    """

    def __init__(self, args: dict[str, Any]) -> None:
        self._args = args

    def check_resume(self, trainer: Any, plain: Plain, overrides: Any) -> None:
        plain(overrides)
        for key in self._args.keys() & {"save_dir", *((*ADJUSTABLE, "data") if trainer.resume else ())}:
            setattr(trainer.args, key, self._args[key])


class LockDataset(Hook):
    """Keeps a staged copy, or anything else of ours that the job reads, from being changed or deleted meanwhile."""

    dispensable = True

    def __init__(self, held: contextlib.ExitStack) -> None:
        self._held = held

    def created(self, trainer: Any) -> None:
        named = [trainer.args.data, *map(trainer.data.get, ("train", "val"))]
        listed = (each for value in named for each in (value if isinstance(value, list) else [value]))
        self._held.enter_context(staged_copies.reading(Path(each) for each in listed if isinstance(each, str | Path)))

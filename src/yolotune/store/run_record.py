"""The record in a run's folder of what started it."""

from dataclasses import dataclass, field
from typing import Any

from yolotune.domain import records
from yolotune.domain.options import Level
from yolotune.domain.settings import Settings

_CHANGED_BY_TRAINING = ("model", "resume", "save_dir", "cfg")


def fingerprint(args: dict[str, Any], keys: tuple[str, ...]) -> str:
    """Of a trainer's arguments, which every checkpoint carries. It tells whether a checkpoint is of a record's run."""
    changing = {*_CHANGED_BY_TRAINING, "batch", *["epochs"] * bool(args.get("time"))}
    return records.digest({key: str(args.get(key)) for key in keys if key not in changing})


RUN_RECORD = "yolotune-run.json"


@dataclass(frozen=True)
class RunRecord:
    """What started a run. It lies in the run's folder, so that `resume` can tell one run from another."""

    file: str
    plan: str
    """A digest of the file's arguments, settings and trainer."""
    job: str
    """The same without the settings, which another sweep of the job would change."""
    given: dict[str, Any]
    args: dict[str, Any]
    """All that ran, with each file spelt in one way."""
    data: Any = None
    """The source dataset, as it can be passed again."""
    keys: tuple[str, ...] = ()
    trained_as: str = ""
    """A digest of those `keys` of the trainer's arguments."""
    settings: Settings | None = None
    trainer: str | None = None
    stage_dir: str | None = None
    unsaved: tuple[str, ...] = ()
    allow: Level = "settings"
    changed: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Each setting that is not as plain Ultralytics would have had it, `from` what and `to` what."""
    turned_off: dict[str, str] = field(default_factory=dict)
    """The accelerations among those that plain Ultralytics has had to stand in for, each with the reason."""

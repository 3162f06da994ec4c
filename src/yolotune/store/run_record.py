"""The record in a run's folder of what started it."""

import contextlib
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from yolotune.domain import records
from yolotune.domain.errors import InputError
from yolotune.domain.options import Level
from yolotune.domain.settings import Settings
from yolotune.inputs.yaml_file import read_bytes
from yolotune.store.writing import write_atomically

RUN_RECORD = "yolotune-run.json"
_CHANGED_BY_TRAINING = ("model", "resume", "save_dir", "cfg")


def fingerprint(args: dict[str, Any], keys: tuple[str, ...]) -> str:
    """Of a trainer's arguments, which every checkpoint carries. It tells whether a checkpoint is of a record's run."""
    changing = {*_CHANGED_BY_TRAINING, "batch", *["epochs"] * bool(args.get("time"))}
    return records.digest({key: str(args.get(key)) for key in keys if key not in changing})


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


def read_record(folder: Path) -> RunRecord | None:
    """Return None where the run has no record that can be read."""
    with contextlib.suppress(InputError, ValueError, TypeError, AttributeError):
        records.check_schema(data := json.loads(read_bytes(folder / RUN_RECORD)), RUN_RECORD)
        return records.load(RunRecord, data)
    return None


def write_record(folder: Path, record: RunRecord) -> None:
    write_atomically(folder / RUN_RECORD, records.to_json(record))

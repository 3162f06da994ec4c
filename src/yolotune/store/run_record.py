"""Builds, reads and writes the file in a run's folder that records what started the run."""

import contextlib
import hashlib
import json
import os
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from yolotune.domain import objects, records
from yolotune.domain.errors import InputError
from yolotune.domain.limits import TimeSpent
from yolotune.domain.options import Level
from yolotune.domain.result import Plan
from yolotune.domain.settings import Settings
from yolotune.inputs.paths import canonical
from yolotune.inputs.resolve import Resolved
from yolotune.inputs.yaml_file import read_bytes
from yolotune.knobs import ARGUMENTS
from yolotune.store.writing import write_atomically

RUN_RECORD = "yolotune-run.json"
_CHANGED_BY_TRAINING = ("model", "resume", "save_dir", "cfg")


def fingerprint(args: dict[str, Any], keys: tuple[str, ...]) -> str:
    """Hash a trainer's arguments. Every checkpoint holds them, so the hash tells whether it is from a recorded run."""
    changing = {*_CHANGED_BY_TRAINING, "batch", *["epochs"] * bool(args.get("time"))}
    return records.digest({key: str(args.get(key)) for key in keys if key not in changing})


@dataclass(frozen=True)
class Identity:
    """What tells a job that keeps its state from any other."""

    key: str
    """A hash of its arguments, its weights and the names of its images. It is the same on any machine."""
    epochs: int
    data: str
    contents: str
    """A hash of the labels, and of the images' sizes."""
    hardware: str
    code: dict[str, str] = field(default_factory=dict)
    """A hash of each of the user's source files that had been imported."""
    inherited: str = ""
    """A hash of the `last.pt` that an earlier job had left in the folder."""


@dataclass(frozen=True)
class RunRecord:
    """What started a run. It lies in the run's folder, so that `resume` can tell one run from another."""

    file: str
    plan: str
    """A hash of the file's arguments, settings and trainer."""
    job: str
    """A hash like `plan` but without the settings, which another sweep of the same job would change."""
    given: dict[str, Any]
    args: dict[str, Any]
    """All arguments of the run, with each path in its canonical form."""
    data: Any = None
    """The source dataset, in a form that can be passed as `data=` again."""
    keys: tuple[str, ...] = ()
    trained_as: str = ""
    """A hash of the trainer's arguments that are named in `keys`."""
    settings: Settings | None = None
    trainer: str | None = None
    stage_dir: str | None = None
    unsaved: tuple[str, ...] = ()
    allow: Level = "settings"
    changed: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Each setting that differs from plain Ultralytics, with its `from` and `to` values."""
    turned_off: dict[str, str] = field(default_factory=dict)
    """The accelerations that fell back to plain Ultralytics, each with the reason."""
    time: TimeSpent | None = None
    """Where the time has gone since the run last started, without its first epoch if there are more."""
    identity: Identity | None = None


def hash_of(file: Path) -> str:
    """Return a hash of the file's content, or nothing if it cannot be read."""
    with contextlib.suppress(OSError):
        return hashlib.sha256(file.read_bytes()).hexdigest()[:16]
    return ""


def read_record(folder: Path) -> RunRecord | None:
    """Return the run's record, or None if it is missing or unreadable."""
    with contextlib.suppress(InputError, ValueError, TypeError, AttributeError):
        records.check_schema(data := json.loads(read_bytes(folder / RUN_RECORD)), RUN_RECORD)
        return records.load(RunRecord, data)
    return None


def write_record(folder: Path, record: RunRecord) -> None:
    write_atomically(folder / RUN_RECORD, records.to_json(record))


def comparable(args: dict[str, Any]) -> dict[str, Any]:
    values = {key: canonical(key, value) for key, value in args.items() if key != "resume"}
    return dict(records.plain(values))


def anchored(data: Any) -> Any:
    return os.path.abspath(data) if isinstance(data, str) and os.path.exists(data) else data


def record_for_train(file: Path | None, stored: Plan, resolved: Resolved) -> RunRecord:
    own = comparable(stored.train)
    if file is None:
        given = comparable(resolved.given)
        return RunRecord("", "", "", given, given, anchored(resolved.given.get("data")))
    return RunRecord(
        file=os.path.realpath(file),
        plan=records.digest(own, stored.settings, stored.trainer),
        job=records.digest({key: own[key] for key in own.keys() - ARGUMENTS.keys()}, stored.trainer),
        given=comparable(resolved.given),
        args=comparable(resolved.plan.train),
        data=anchored(resolved.plan.train.get("data")),
    )


def record_for_script(model: str, args: dict[str, Any], plan: Plan, trainer: str | None, allow: Level) -> RunRecord:
    given = comparable({"model": model} | args)
    script = getattr(sys.modules["__main__"], "__file__", "")
    return RunRecord(
        file=script and os.path.realpath(script),
        plan="",
        job="",
        given=given,
        args=given | plan.train,
        data=anchored(records.plain(args.get("data"))),
        settings=plan.settings,
        trainer=trainer,
        unsaved=objects.unsaved(args),
        allow=allow,
    )

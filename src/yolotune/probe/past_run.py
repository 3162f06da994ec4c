"""Reads a run's folder: its epochs' times, and the arguments that it was given and really used."""

import contextlib
import csv
import math
import pickle
import zipfile
from pathlib import Path
from typing import Any

from yolotune.domain.errors import InputError
from yolotune.domain.explanation import Epoch, PastRun
from yolotune.inputs.checks import unquoted
from yolotune.inputs.yaml_file import read_mapping, read_text
from yolotune.store.run_record import read_record

_RESULTS, _ARGUMENTS, _STANDALONE_ARGUMENTS = "results.csv", "args.yaml", "opt.yaml"


class _Placeholder(dict[Any, Any]):
    """A stand-in for any class or function that a checkpoint names."""

    def __init__(self, *args: Any, **options: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


class _PlainValuesOnly(pickle.Unpickler):
    """An unpickler that imports and calls nothing that the file names. It needs no torch, and is safe on any file."""

    def find_class(self, module: str, name: str) -> Any:
        return _Placeholder

    def persistent_load(self, identifier: Any) -> None:
        return None


def _used_arguments(folder: Path) -> dict[str, Any]:
    """Return the arguments stored in `last.pt`, or an empty dict if that file is missing or is being written."""
    with contextlib.suppress(Exception), zipfile.ZipFile(folder / "weights" / "last.pt") as archive:
        name = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
        used = _PlainValuesOnly(archive.open(name)).load()["train_args"]
        return {key: value for key, value in used.items() if not isinstance(value, _Placeholder)}
    return {}


def _epochs(file: Path) -> tuple[Epoch, ...]:
    """Read each epoch's duration. The `time` column is cumulative, and restarts where the run was resumed."""
    lines = read_text(file).splitlines() if file.exists() else []
    try:
        table = [[cell.strip().lower() for cell in row] for row in csv.reader(lines)]
    except csv.Error:
        table = [["unreadable"]]
    header, *rows = [row for row in table if any(row)] or [["epoch"]]
    if "epoch" not in header:
        raise InputError(
            f"{file} has no column `epoch` between commas.", "Use the file as Ultralytics wrote it, not a re-saved one."
        )
    if "time" not in header:
        return ()
    epochs: list[Epoch] = []
    before = math.inf
    for count, row in enumerate(rows, 1):
        if count == len(rows) and len(row) < len(header):  # a run that is still training may be writing it
            break
        try:
            number, clock = int(float(row[header.index("epoch")])), float(row[header.index("time")])
        except (ValueError, IndexError, OverflowError):
            number, clock = 0, math.nan
        if len(row) != len(header) or not 0 < clock < math.inf:
            raise InputError(
                f"In {file}, row {count} does not have an epoch and a time under those columns.",
                "Correct or remove that row.",
            )
        if clock != before:  # skip a row that was written twice
            epochs.append(Epoch(number, clock - before if clock > before else clock, clock < before))
        before = clock
    return tuple(epochs)


def _is_a_run(folder: Path) -> bool:
    return any((folder / name).is_file() for name in (_RESULTS, _ARGUMENTS, _STANDALONE_ARGUMENTS))


def find_run(path: Path) -> Path | None:
    """Return the run's folder, given that folder, its `weights` folder or a file in either."""
    if not path.exists():
        raise InputError(f"There is nothing at {path}.", "Give a run's folder, such as runs/detect/train.")
    start = path.parent if path.is_file() else path
    return next(filter(_is_a_run, (start, *[start.parent] * (start.name == "weights"))), None)


def find_runs(project: Path) -> list[Path]:
    """Return the folders of the runs one or two levels inside a project's folder, the oldest first."""
    if not (runs := [each for each in (*project.glob("*"), *project.glob("*/*")) if _is_a_run(each)]):
        raise InputError(
            f"{project} has no {_RESULTS} or {_ARGUMENTS}, so it is not a run's folder, and it holds no runs.",
            "Give one, such as runs/detect/train.",
        )
    return sorted(runs, key=lambda folder: (folder.stat().st_mtime, folder))


def read_run(folder: Path) -> PastRun:
    file = next((folder / name for name in (_ARGUMENTS, _STANDALONE_ARGUMENTS) if (folder / name).is_file()), None)
    record = read_record(folder)
    return PastRun(
        folder=str(folder),
        epochs=_epochs(folder / _RESULTS),
        asked={key: unquoted(key, value) for key, value in read_mapping(file).items()} if file else {},
        used=_used_arguments(folder),
        settings=record.settings if record else None,
        standalone=bool(file and file.name == _STANDALONE_ARGUMENTS),
        time=record.time if record else None,
    )

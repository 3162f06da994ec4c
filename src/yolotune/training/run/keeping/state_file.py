"""The file in a run's folder that holds its state after its last finished epoch."""

import csv
import zipfile
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import torch

from yolotune.domain.errors import InputError
from yolotune.training import saving

NAME, VERSION = "yolotune.state", 1


@dataclass(frozen=True)
class State:
    shared: dict[str, Any]
    ranks: list[dict[str, Any]]
    conditions: dict[str, str]
    table: bytes
    """All of results.csv."""
    epochs: int
    """As they were asked for. With `time=`, the trainer has another number."""
    batch: int
    iterations: float | None
    """The number of steps by which `optimizer=auto` chose."""
    last_step: int
    """The number of the batch after which the optimizer last stepped."""
    mosaic_is_closed: bool
    callbacks_change_it: bool
    """Whether the user's callbacks have changed it after a checkpoint, so that it is saved only after them."""
    seconds: float
    results: bytes | None = None
    """What `model.train()` returned, and the random state then. Only a finished run has these."""

    @property
    def epochs_done(self) -> int:
        return int(self.shared["counts"]["epoch"] + 1)

    @property
    def has_stopped(self) -> bool:
        return bool(self.shared["counts"]["stop"])


class Unusable(Exception):
    """The message says what is wrong with the file."""


def write(folder: Path, state: State) -> None:
    saving.write_whole(folder / NAME, lambda file: torch.save({"version": VERSION} | vars(state), file))


def _epochs_in_the_table(folder: Path) -> int:
    file = folder / "results.csv"
    rows = csv.reader(file.read_text(encoding="utf-8", errors="replace").splitlines() if file.exists() else [])
    return max((int(row[0]) for row in rows if row and row[0].strip().isdecimal()), default=0)


def read(folder: Path) -> State:
    try:
        with zipfile.ZipFile(folder / NAME) as archive:
            if archive.testzip():  # torch checks no checksum
                raise Unusable("is damaged")
        content = torch.load(folder / NAME, map_location="cpu", weights_only=False)
        if (version := content["version"]) == VERSION:
            state = State(**{field.name: content[field.name] for field in fields(State)})
    except FileNotFoundError:
        raise Unusable("is missing") from None
    except Exception:
        raise Unusable("is damaged") from None
    if version != VERSION:
        raise InputError(f"{folder / NAME} was written by a newer yolotune.", "Upgrade yolotune.")
    if _epochs_in_the_table(folder) > state.epochs_done + 1:  # one ahead is an epoch that a kill left half saved
        raise Unusable("is older than the run's checkpoint")
    return state

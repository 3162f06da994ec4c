"""Records a staged copy's source, its size and every file that we wrote. It uses SQLite to keep memory use low."""

import json
import os
import shutil
import sqlite3
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from yolotune.domain.errors import InputError

NAME = "yolotune-stage.db"
VERSION = 2
_TABLES = (
    "images (stem BLOB PRIMARY KEY, source BLOB, stamp TEXT, target BLOB, shrunk INTEGER)",
    "written (path BLOB PRIMARY KEY, size INTEGER, mtime INTEGER, hash TEXT)",
    "facts (name TEXT PRIMARY KEY, value TEXT)",
)
_LOCK_SECONDS = 2  # a reader that holds the record for longer than this is training on the copy


@dataclass(frozen=True)
class Image:
    """One image of a staged copy. `target` is its path relative to the copy, and `stem` is that without the suffix."""

    stem: str
    source: str
    stamp: str
    """A hash that changes with the source image, its label and the recipe."""
    target: str | None = None
    """The image's path in the copy, or None if the source cannot be read."""
    shrunk: bool = False


@dataclass(frozen=True)
class Written:
    size: int
    mtime: int
    hash: str


def damaged(folder: Path, error: sqlite3.Error) -> InputError:
    return InputError(
        f"The record of the staged copy, {folder / NAME}, is damaged: {error}.",
        f"Stage to a new folder, or delete {folder} and stage again.",
    )


def version_of(db: sqlite3.Connection, folder: Path) -> int:
    version = int(db.execute("PRAGMA user_version").fetchone()[0])
    if version > VERSION:
        raise InputError(f"{folder} was staged by a newer yolotune.", "Upgrade, or stage to another folder.")
    return version


def facts_of(db: sqlite3.Connection) -> dict[str, Any]:
    try:
        return {name: json.loads(value) for name, value in db.execute("SELECT name, value FROM facts")}
    except (ValueError, TypeError):
        raise sqlite3.DatabaseError("a fact is not JSON") from None


def _image(row: tuple[Any, ...]) -> Image:
    stem, source, stamp, target, shrunk = row
    return Image(os.fsdecode(stem), os.fsdecode(source), stamp, target and os.fsdecode(target), bool(shrunk))


class Manifest:
    """A staged copy's open record. Nothing is saved until `commit`, not even the upgrade from an older version."""

    def __init__(self, folder: Path) -> None:
        file = folder / NAME
        if file.exists() and file.stat().st_nlink > 1:  # after `cp -al`, two copies would write one record
            os.replace(shutil.copy(file, folder / f".{NAME}.{os.getpid()}"), file)
        self.db = sqlite3.connect(file, timeout=_LOCK_SECONDS, isolation_level=None)
        try:
            self.db.execute("BEGIN")
            self.version = version_of(self.db, folder)
            if self.version < VERSION:
                self._upgrade()
            self.facts = facts_of(self.db)
        except BaseException:
            self.db.close()
            raise

    def _upgrade(self) -> None:
        for table in _TABLES:
            self.db.execute(f"CREATE TABLE {table}")
        if self.db.execute("SELECT 1 FROM sqlite_master WHERE name = 'files'").fetchone():
            self.db.execute("INSERT INTO images SELECT stem, source, stamp, target, 0 FROM files")
            self.db.execute("DROP TABLE files")
        self.db.execute(f"PRAGMA user_version = {VERSION}")

    def note(self, **facts: Any) -> None:
        self.facts |= facts
        self.db.executemany("REPLACE INTO facts VALUES (?, ?)", [(k, json.dumps(v)) for k, v in facts.items()])

    def image(self, stem: str) -> Image | None:
        row = self.db.execute("SELECT * FROM images WHERE stem = ?", (os.fsencode(stem),)).fetchone()
        return _image(row) if row else None

    def images(self, condition: str = "1") -> Iterator[Image]:
        return map(_image, self.db.execute(f"SELECT * FROM images WHERE {condition}"))

    def record(self, image: Image) -> None:
        stem, source, target = (path and os.fsencode(path) for path in (image.stem, image.source, image.target))
        self.db.execute("REPLACE INTO images VALUES (?, ?, ?, ?, ?)", (stem, source, image.stamp, target, image.shrunk))

    def written(self, path: str) -> Written | None:
        row = self.db.execute("SELECT size, mtime, hash FROM written WHERE path = ?", (os.fsencode(path),)).fetchone()
        return Written(*row) if row else None

    def own(self, path: str, file: Written) -> None:
        self.db.execute("REPLACE INTO written VALUES (?, ?, ?, ?)", (os.fsencode(path), *vars(file).values()))

    def disown(self, path: str) -> None:
        self.db.execute("DELETE FROM written WHERE path = ?", (os.fsencode(path),))

    def commit(self) -> None:
        """Save the changes. While a job is reading the copy, this fails with SQLite's `locked` error."""
        self.db.execute("COMMIT")
        self.db.execute("BEGIN")

    def close(self) -> None:
        self.db.close()

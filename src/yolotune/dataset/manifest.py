"""A staged dataset's record of where each file came from. It is SQLite, so that it need not fit in memory."""

import contextlib
import itertools
import os
import sqlite3
import time
from collections.abc import Iterator
from pathlib import Path

from yolotune.domain import SCHEMA
from yolotune.domain.errors import InputError

NAME = "yolotune-stage.db"


class Manifest:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.run = time.time_ns()
        self._saved = time.monotonic()
        self.db = sqlite3.connect(folder / NAME)
        version = self.db.execute("PRAGMA user_version").fetchone()[0]
        if version > SCHEMA:
            self.db.close()
            raise InputError(f"{folder} was staged by a newer yolotune.", "Upgrade, or stage to another folder.")
        self.db.executescript(
            f"""PRAGMA user_version = {SCHEMA};
            CREATE TABLE IF NOT EXISTS files
            (stem BLOB PRIMARY KEY, source BLOB, stamp TEXT, target BLOB, run INTEGER);"""
        )

    def claim(self, stem: str, source: str) -> str:
        """A name of its own for this source: a.jpg and a.png, or an image listed twice, must not share one."""
        wanted, origin = os.fsencode(stem), os.fsencode(source)
        for attempt in itertools.count():
            name = wanted + (b"~%d" % attempt if attempt else b"")
            row = self.db.execute("SELECT source, run FROM files WHERE stem = ?", (name,)).fetchone()
            if row is None:
                self.db.execute("INSERT INTO files VALUES (?, ?, NULL, NULL, ?)", (name, origin, self.run))
                break
            if row[0] == origin and row[1] != self.run:
                self.db.execute("UPDATE files SET run = ? WHERE stem = ?", (self.run, name))
                break
        return os.fsdecode(name)

    def previous(self, stem: str) -> tuple[str | None, Path | None]:
        stamp, target = self.db.execute(
            "SELECT stamp, target FROM files WHERE stem = ?", (os.fsencode(stem),)
        ).fetchone()
        return stamp, self.folder / os.fsdecode(target) if target else None

    def record(self, stem: str, stamp: str | None, target: Path | None) -> None:
        relative = os.fsencode(target.relative_to(self.folder)) if target else None
        self.db.execute("UPDATE files SET stamp = ?, target = ? WHERE stem = ?", (stamp, relative, os.fsencode(stem)))
        if time.monotonic() - self._saved > 1:
            self.db.commit()
            self._saved = time.monotonic()

    def finished(self) -> int:
        return int(self.db.execute("SELECT count(target) FROM files").fetchone()[0])

    def drop_unseen(self) -> Iterator[Path]:
        """The files whose sources have gone."""
        for (target,) in self.db.execute("SELECT target FROM files WHERE run != ? AND target NOT NULL", (self.run,)):
            yield self.folder / os.fsdecode(target)
        self.db.execute("DELETE FROM files WHERE run != ?", (self.run,))

    def close(self) -> None:
        with contextlib.closing(self.db):
            self.db.commit()

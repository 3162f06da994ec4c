"""Stores what Ultralytics' scan found in each image and its label, so that only changed files are scanned again."""

import contextlib
import sqlite3
from collections.abc import Iterable
from typing import NamedTuple

from yolotune.domain import records
from yolotune.store import folders

VERSION = 1


class Scanned(NamedTuple):
    stamp: bytes
    """A hash of the files' sizes and times, and of the scan's options."""
    result: bytes


class ScanStore:
    """One split's results. A store of another version, or for other code, has another name and is not read."""

    def __init__(self, folder: str, code: str) -> None:
        self._path = folders.place("scans", records.digest(folder, code, VERSION))

    def _opened(self) -> "contextlib.closing[sqlite3.Connection]":
        self._path.parent.mkdir(parents=True, exist_ok=True)
        return contextlib.closing(sqlite3.connect(self._path))

    def read(self) -> dict[bytes, Scanned]:
        """Return the results by the image's path. A damaged store is deleted."""
        try:
            with self._opened() as connection:
                connection.execute("CREATE TABLE IF NOT EXISTS scans (image BLOB PRIMARY KEY, stamp BLOB, result BLOB)")
                return {row[0]: Scanned(*row[1:]) for row in connection.execute("SELECT * FROM scans")}
        except (sqlite3.OperationalError, OSError):  # it is locked, or cannot be made
            return {}
        except sqlite3.DatabaseError:
            self.delete()
            return {}

    def add(self, rows: Iterable[tuple[bytes, Scanned]]) -> None:
        """Store these results, unless the disk is full or read-only."""
        with contextlib.suppress(sqlite3.Error, OSError), self._opened() as connection, connection:
            connection.executemany("REPLACE INTO scans VALUES (?, ?, ?)", ((image, *each) for image, each in rows))

    def delete(self) -> None:
        with contextlib.suppress(OSError):
            self._path.unlink()

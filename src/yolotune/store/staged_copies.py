"""Tells a staged copy's readers whether it is complete and how far it was shrunk, and keeps it from changing.

A reader keeps a read transaction open on the copy's manifest. SQLite then lets no one commit, on any system, and
staging commits before it touches a file. The lock is released however the reader ends. POSIX also releases it if the
reader's process opens and closes that file elsewhere, so the reader holds our own lock on the folder too.
"""

import contextlib
import os
import sqlite3
from collections.abc import Iterable, Iterator
from pathlib import Path

from yolotune.domain.errors import InputError
from yolotune.domain.job import Sizing
from yolotune.inputs.yaml_file import read_mapping
from yolotune.store import locks, manifest
from yolotune.store.folders import cache_dir


class CopyInUse(InputError):
    def __init__(self, folder: Path) -> None:
        super().__init__(
            f"The copy in {folder} must change, and a job is reading it.",
            "Wait for that job to end, or stage to another folder.",
        )


def _size_in_version_1(db: sqlite3.Connection, folder: Path) -> Sizing | None:
    """Work out the image size of a copy with manifest version 1, which kept none, by comparing images with sources."""
    from PIL import Image

    shrunk = []
    for source, target in db.execute("SELECT source, target FROM files WHERE target NOT NULL LIMIT 32").fetchall():
        with contextlib.suppress(OSError), Image.open(source) as old, Image.open(folder / os.fsdecode(target)) as new:
            shrunk += [new.size] * (max(new.size) < max(old.size))
    if not shrunk:
        return None
    long_side = min(map(max, shrunk))
    return Sizing(long_side, "long") if long_side % 32 == 0 else Sizing(min(map(min, shrunk)), "short")


def _size(db: sqlite3.Connection, folder: Path) -> Sizing | None:
    if manifest.version_of(db, folder) == 1:
        return _size_in_version_1(db, folder)
    facts = manifest.facts_of(db) if manifest.version_of(db, folder) else {}
    if not facts.get("complete"):
        raise InputError(
            f"{folder} is an unfinished staged copy{' of ' + facts['source'][0] if 'source' in facts else ''}.",
            "Run the same `yolotune stage` command again; it goes on where it stopped.",
        )
    return Sizing(**facts["shrunk_to"]) if facts["shrunk_to"] else None


def _copies(paths: Iterable[Path]) -> list[Path]:
    folders = {folder for path in map(Path, map(os.path.realpath, paths)) for folder in (path, *path.parents)}
    return sorted(folder for folder in folders if os.path.isfile(folder / manifest.NAME))


@contextlib.contextmanager
def _opened(folder: Path) -> Iterator[Sizing | None]:
    with contextlib.ExitStack() as held:
        try:
            db = held.enter_context(contextlib.closing(sqlite3.connect(folder / manifest.NAME, timeout=60)))
            db.execute("BEGIN")
            size = _size(db, folder)
        except sqlite3.Error as error:
            raise manifest.damaged(folder, error) from None
        yield size


@contextlib.contextmanager
def reading(paths: Iterable[Path]) -> Iterator[None]:
    """Keep the staged copies and other folders of our cache in which these paths lie, if any, from changing.

    Raise if a copy is unfinished.
    """
    paths, cache = [Path(os.path.realpath(path)) for path in paths], Path(os.path.realpath(cache_dir()))
    with contextlib.ExitStack() as held:
        for folder in {
            f for path in paths for f in (path, *path.parents) if cache in (f.parent, f.parent.parent) and f.is_dir()
        }:
            held.enter_context(locks.using(folder))
        for folder in _copies(paths):
            held.enter_context(_opened(folder))
            held.enter_context(locks.using(folder))
        yield


def shrunk_to(paths: Iterable[Path]) -> Sizing | None:
    """Return the smallest image size of the staged copies that hold these paths. Raise if one is unfinished."""
    sizes = []
    for folder in _copies(paths):
        with _opened(folder) as size:
            sizes += [size] if size else []
    return min(sizes, key=lambda size: size.pixels, default=None)


def _named_by_a_command(folder: Path) -> bool:
    """Return whether another process's command line names this copy. Plain `yolo train` holds no lock of ours."""
    import psutil

    ours = {os.getpid(), *(parent.pid for parent in psutil.Process().parents())}
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError, InputError):
            given = {key: value for key, _, value in (word.partition("=") for word in process.cmdline()) if value}
            if "cfg" in given and (cfg := Path(process.cwd(), given["cfg"])).is_file():
                given = read_mapping(cfg) | given
            if (
                process.pid not in ours
                and "data" in given
                and folder in _copies([Path(process.cwd(), str(given["data"]))])
            ):
                return True
    return False


def in_use(folder: Path) -> bool:
    return locks.is_in_use(folder) or _named_by_a_command(folder)

"""`yolotune cache`: lists and clears what yolotune keeps. Anything else in its folder is left alone."""

import contextlib
import os
import shutil
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from pathlib import Path

from yolotune.dataset.staging.discard import discard
from yolotune.domain.errors import InputError
from yolotune.domain.result import CacheEntry, CacheListing
from yolotune.store import folders, locks, manifest, packs
from yolotune.store.folders import KINDS


def _delete(path: Path) -> None:
    if path.is_dir():
        with locks.claimed(path):
            shutil.rmtree(path)
    else:
        path.unlink()


# Entries of these kinds are not named by a hash, so a marker file shows that yolotune made the folder.
_MARKER_FILES = {"images": packs.FILE, "staged": manifest.NAME, "demo": "complete"}


def _entries(kind: str, home: Path) -> list[Path]:
    paths = sorted(home.glob(KINDS[kind].format("*" if kind in _MARKER_FILES else "[0-9a-f]" * 16)))
    ours = (path for path in paths if kind not in _MARKER_FILES or (path / _MARKER_FILES[kind]).is_file())
    return [path for path in ours if path.exists() and not path.is_symlink()]


def _measured(kind: str, path: Path) -> CacheEntry:
    size, changed = 0, path.stat().st_mtime
    for file in [Path(folder, name) for folder, _, names in os.walk(path) for name in names] or [path]:
        with contextlib.suppress(OSError):
            status = file.lstat()
            size += min(status.st_size, 512 * getattr(status, "st_blocks", status.st_size))
            changed = max(changed, status.st_mtime)
    return CacheEntry(kind, str(path), size, datetime.fromtimestamp(changed).astimezone().isoformat(timespec="seconds"))


def _cleared(entry: CacheEntry) -> CacheEntry:
    try:
        reason = (discard if entry.kind == "staged" else _delete)(Path(entry.path))
    except InputError as error:
        reason = error.cause
    except OSError as error:
        reason = error.strerror or str(error)
    return replace(entry, removed=not reason, reason=reason or "")


def cache(kinds: Sequence[str] = (), clear: bool = False) -> CacheListing:
    """List the entries of these kinds, or of all kinds. With `clear`, delete those that no job is using."""
    for unknown in set(kinds) - KINDS.keys():
        raise InputError(f"yolotune keeps nothing called {unknown!r}.", f"Choose among {', '.join(KINDS)}.")
    home = Path(os.path.realpath(folders.cache_dir()))
    entries = [_measured(kind, path) for kind in KINDS if kind in (kinds or KINDS) for path in _entries(kind, home)]
    return CacheListing(str(home), tuple(map(_cleared, entries) if clear else entries))

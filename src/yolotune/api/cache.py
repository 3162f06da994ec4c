"""Lists and clears what yolotune keeps in its cache folder. Anything else in that folder is not ours to touch."""

import contextlib
import os
import shutil
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from yolotune.dataset.staging.discard import discard
from yolotune.domain.errors import InputError
from yolotune.domain.job import TASKS
from yolotune.domain.result import Cache, Kept
from yolotune.store import folders, locks, manifest, packs


def _delete(path: Path) -> None:
    if path.is_dir():
        with locks.claimed(path):
            shutil.rmtree(path)
    else:
        path.unlink()


class _Kind(NamedTuple):
    patterns: Sequence[str]
    signs: tuple[str, ...]
    """The files that show a folder to be ours."""
    remove: Callable[[Path], str | None] = _delete


_DIGEST = "[0-9a-f]" * 16
KINDS = {
    "images": _Kind(["images/*"], (packs.FILE,)),
    "staged": _Kind(["staged/*"], (manifest.NAME,), discard),
    "unpacked": _Kind([f"unpacked/{_DIGEST}"], ()),
    "sweeps": _Kind([f"sweeps/{_DIGEST}"], ()),
    "plans": _Kind([f"plans/{_DIGEST}"], ()),
    "winners": _Kind([f"winners/{_DIGEST}.json"], ()),
    "timings": _Kind([f"timings/{_DIGEST}.json"], ()),
    "demo": _Kind([f"demo-{task}" for task in TASKS], ("complete",)),
}


def _measured(kind: str, path: Path) -> Kept:
    size, changed = 0, path.stat().st_mtime
    for file in [Path(folder, name) for folder, _, names in os.walk(path) for name in names] or [path]:
        with contextlib.suppress(OSError):
            status = file.lstat()
            size += min(status.st_size, 512 * getattr(status, "st_blocks", status.st_size))
            changed = max(changed, status.st_mtime)
    return Kept(kind, str(path), size, datetime.fromtimestamp(changed).astimezone().isoformat(timespec="seconds"))


def _cleared(entry: Kept) -> Kept:
    try:
        reason = KINDS[entry.kind].remove(Path(entry.path))
    except InputError as error:
        reason = error.cause
    except OSError as error:
        reason = error.strerror or str(error)
    return replace(entry, removed=not reason, reason=reason or "")


def kept(kinds: Sequence[str] = (), clear: bool = False) -> Cache:
    """Without `kinds`, all of them."""
    for unknown in set(kinds) - KINDS.keys():
        raise InputError(f"yolotune keeps nothing called {unknown!r}.", f"Choose among {', '.join(KINDS)}.")
    home = Path(os.path.realpath(folders.cache_dir()))
    entries = [
        _measured(name, path)
        for name, kind in KINDS.items()
        if name in (kinds or KINDS)
        for path in sorted(path for pattern in kind.patterns for path in home.glob(pattern))
        if path.exists() and not path.is_symlink() and all((path / sign).is_file() for sign in kind.signs)
    ]
    return Cache(str(home), tuple(map(_cleared, entries) if clear else entries))

"""Deletes a staged copy, except for files that were changed or added after staging."""

import contextlib
import os
import sqlite3
from pathlib import Path

from filelock import FileLock

from yolotune.dataset.staging.folder import LOCK, UNFINISHED, Folder
from yolotune.store import manifest, staged_copies


def _our_files(record: manifest.Manifest) -> list[str]:
    return [os.fsdecode(path) for (path,) in record.db.execute("SELECT path FROM written")]


def discard(root: Path) -> str | None:
    """Delete the copy. Return the reason if anything is left, or else None."""
    try:
        with FileLock(root / LOCK, timeout=0), contextlib.closing(manifest.Manifest(root)) as record:
            if record.version == 1:
                return "an earlier yolotune made it, and did not note which files are its own; delete the folder"
            if staged_copies.in_use(root):
                return "a job is using it"
            record.note(complete=False)
            record.commit()
            names = _our_files(record)
            folder = Folder(root, record, classify=(root / f"train{UNFINISHED}").exists())
            for name in sorted(names, key=lambda name: os.sep in name):  # data.yaml first, so no one trains on a part
                if folder.state(name) == "ours":
                    folder.remove(name)
                    folder.remove_derived(os.path.splitext(name)[0] + ".npy")
            for place in sorted({parent for name in names for parent in Path(name).parents[:-1]}, reverse=True):
                folder.remove_derived(f"{place}.cache")
                folder.prune(str(place))
            folder.remove_working_folders()
            record.commit()
    except (TimeoutError, sqlite3.Error) as error:
        return "a job is using it" if "lock" in str(error) else f"its record cannot be read: {error}"
    if {path.name for path in root.iterdir()} - {manifest.NAME, LOCK}:
        return "it holds files that yolotune did not write"
    for name in (manifest.NAME, LOCK):
        (root / name).unlink(missing_ok=True)
    root.rmdir()
    return None

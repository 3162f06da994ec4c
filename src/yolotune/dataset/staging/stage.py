"""Writes a copy of a dataset, resized to what a job can use. The copy is always complete or marked unfinished."""

import contextlib
import math
import os
import sqlite3
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

import cv2
import yaml
from filelock import FileLock
from PIL import Image

from yolotune.dataset.layout import TRAINING_KEYS, Layout, resolve
from yolotune.dataset.staging import source
from yolotune.dataset.staging.changes import Changes
from yolotune.dataset.staging.folder import INCOMING, LOCK, Folder, refuse_link
from yolotune.dataset.staging.resize import Recipe
from yolotune.dataset.staging.update import Update
from yolotune.dataset.view import data_yaml
from yolotune.domain import errors
from yolotune.domain.errors import InputError, YolotuneError
from yolotune.domain.job import Job
from yolotune.domain.out_of_memory import is_out_of_memory
from yolotune.inputs.yaml_file import read_mapping
from yolotune.store import folders, manifest, staged_copies

_UNREADABLE, _NOTICE, _DATA, _CLASS_NAMES = (
    "unreadable.txt",
    "UNFINISHED.txt",
    "data.yaml",
    ".ndjson.yaml",
)
_NOTICE_TEXT = b"This copy is unfinished. Run the same `yolotune stage` command again.\n"
Progress = Callable[[int, int], None]


@dataclass
class Staged:
    data: str
    """What to pass as `data=`."""
    images: int = 0
    written: int = 0
    removed: int = 0
    unreadable: int = 0
    """The number of unreadable images. `unreadable.txt` in the copy lists each one with the reason."""
    bytes: int = 0
    seconds: float = 0.0
    psnr: float | None = None
    """The JPEGs' peak signal-to-noise ratio in dB against a lossless copy, over the first images encoded."""
    examples: list[str] = field(default_factory=list)
    set_aside: int = 0
    """The number of files that were edited in the copy, and have been moved to `set_aside_in`."""
    set_aside_in: str | None = None


def _check_destination(out: Path) -> None:
    if out.is_file() or (out.is_dir() and not (out / manifest.NAME).exists() and set(os.listdir(out)) - {LOCK}):
        raise InputError(f"{out} already holds something that yolotune did not stage.", "Choose a new or empty folder.")
    for name in (LOCK, INCOMING, manifest.NAME, f"{manifest.NAME}-journal"):
        refuse_link(out / name)


def _description(layout: Layout) -> tuple[str, bytes | None]:
    """Return the name and content of the file that names the classes.

    Class folders need one only if they were converted from NDJSON.
    """
    if not layout.classify:
        return _DATA, data_yaml(layout, None, list(layout.splits)).encode()
    names = layout.root / _CLASS_NAMES
    return _CLASS_NAMES, names.read_bytes() if names.is_file() else None


def _differing_key(file: Path, ours: bytes) -> str | None:
    implied: dict[str, Any] = {"channels": 3, "path": str(file.parent)}
    theirs, wanted = implied | read_mapping(file), implied | yaml.safe_load(ours)
    if isinstance(theirs.get("names"), list):
        theirs["names"] = dict(enumerate(theirs["names"]))
    return next((key for key in (*wanted, *TRAINING_KEYS, "test") if theirs.get(key) != wanted.get(key)), None)


def _keeps_users_description(folder: Folder, name: str, content: bytes | None) -> bool:
    """Return whether to keep the user's edited `data.yaml`. It is kept as long as it describes the same dataset."""
    file = folder.path(name)
    if name != _DATA or content is None or folder.state(name) in {"ours", "missing"}:
        return False
    if file.read_bytes() == content and not file.is_symlink():
        folder.manifest.own(name, folder.fingerprint(file))
        return False
    key = _differing_key(file, content)
    if key and not folder.manifest.facts.get("upgrading"):  # version 1 cannot tell an edit from an older source
        raise InputError(
            f"{file} was edited, and its `{key}` is not the source's.",
            "Rename that file to keep it, and stage again; or make the change in the source.",
        )
    return not key


def _problems(changes: Changes) -> list[str]:
    rows = changes.manifest.db.execute("SELECT problem FROM wanted WHERE problem NOT NULL ORDER BY stem")
    return [os.fsdecode(problem) for (problem,) in rows]


def _begin(changes: Changes, description: str, keep_description: bool) -> None:
    """Mark the copy unfinished, for yolotune and for plain Ultralytics, before anything else in it changes."""
    folder, record = changes.folder, changes.manifest
    if (record.facts.get("complete") or record.version == 1) and staged_copies.in_use(folder.root):
        raise staged_copies.CopyInUse(folder.root)
    record.note(source=changes.identity, complete=False)
    record.commit()
    if not keep_description:
        folder.remove(description)
    if changes.layout.classify or folder.hidden or any(folder.root.glob("*.y*ml")):
        folder.hide_training_images()
    folder.make_folder(INCOMING)
    folder.clear_incoming()
    folder.put(_NOTICE, _NOTICE_TEXT)


def _finish(changes: Changes, description: str, content: bytes | None) -> None:
    folder, record = changes.folder, changes.manifest
    for place in filter(lambda place: not place.exists(), changes.layout.places):
        raise source.Changed(place)
    for name in changes.folders:
        folder.make_folder(name)
    if problems := _problems(changes):
        folder.put(_UNREADABLE, "".join(f"{line}\n" for line in problems).encode(errors="backslashreplace"))
    elif folder.state(_UNREADABLE) == "ours" or record.facts.get("upgrading"):
        folder.remove(_UNREADABLE)
    if content is not None:
        folder.put(description, content)
    folder.show_training_images()
    folder.remove(_NOTICE)
    folder.prune(INCOMING)
    # If the source is itself a staged copy, its size also limits this copy's.
    sizes = [changes.recipe.sizing] * bool(changes.count("images WHERE shrunk"))
    smallest = min(
        filter(None, (*sizes, staged_copies.shrunk_to(changes.layout.places))), key=lambda s: s.pixels, default=None
    )
    record.note(complete=True, upgrading=False, shrunk_to=smallest and vars(smallest))
    record.commit()


def _refresh(layout: Layout, recipe: Recipe, folder: Folder, threads: int, progress: Progress) -> Staged:
    changes, record = Changes(layout, recipe, folder), folder.manifest
    result = Staged(str(folder.root if layout.classify else folder.root / _DATA))
    result.removed = changes.count("images WHERE target NOT NULL AND stem NOT IN (SELECT stem FROM wanted)")
    name, content = _description(layout)
    kept = _keeps_users_description(folder, name, content)
    described = kept or content == (folder.path(name).read_bytes() if folder.path(name).is_file() else None)
    if changes.any() or not described or folder.hidden or not record.facts.get("complete"):
        update = Update(changes, threads)
        update.check_space()
        _begin(changes, name, kept)
        update.remove_outdated()
        update.write(progress)
        _finish(changes, name, None if kept else content)
        result.written, result.set_aside = update.written, folder.set_aside
        result.set_aside_in = str(folder.aside) if folder.set_aside else None
        if any(update.squared_errors):
            result.psnr = 10 * math.log10(255**2 / fmean(update.squared_errors))
    problems = _problems(changes)
    result.unreadable, result.examples = len(problems), problems[:5]
    totals = "SELECT count(*), total(size) FROM images JOIN written ON path = target"
    result.images, result.bytes = map(int, record.db.execute(totals).fetchone())
    return result


def _failure(out: Path, error: Exception) -> YolotuneError:
    again = "Then run it again: it goes on where it stopped."
    if isinstance(error, OSError):
        return YolotuneError(f"Cannot write the copy in {out}: {error}.", f"{errors.remedy(error)} {again}")
    if not isinstance(error, sqlite3.Error):
        return YolotuneError(f"Memory ran out while staging in {out}.", f"Free some, or allow more. {again}")
    if "locked" in str(error):
        return staged_copies.CopyInUse(out)
    if any(sign in str(error) for sign in ("disk is full", "I/O error", "readonly", "unable to open")):
        return YolotuneError(
            f"Cannot write the copy's record in {out}: {error}.",
            f"Check that this folder and TMPDIR can be written to and have room. {again}",
        )
    return manifest.damaged(out, error)


def stage(
    layout: Layout,
    job: Job,
    out: Path,
    threads: int,
    lossless: bool = False,
    progress: Progress = lambda done, total: None,
    hold: contextlib.ExitStack | None = None,
    scratch: bool = False,
) -> Staged:
    """Bring `out` up to date with the source. With `hold`, the copy then cannot change until that stack is closed."""
    start, out = time.perf_counter(), Path(os.path.realpath(out.expanduser()))
    source.check_apart(layout, out, our_folder=scratch or out.is_relative_to(folders.cache_dir().resolve()))
    recipe = Recipe(job.sizing, lossless, layout.channels)
    cv2.setNumThreads(0)  # one image for each core scales better than one image on all of them
    Image.init()  # a decoder that failed to load later, for lack of memory, would make good images unreadable
    try:
        _check_destination(out)
        out.mkdir(parents=True, exist_ok=True)
        with staged_copies.reading(layout.places), FileLock(out / LOCK):
            with contextlib.closing(manifest.Manifest(out)) as record:
                result = _refresh(layout, recipe, Folder(out, record, layout.classify), threads, progress)
            if hold is not None:
                hold.enter_context(staged_copies.reading([out]))
    except (OSError, sqlite3.Error, MemoryError) as error:
        raise _failure(out, error) from None
    except (cv2.error, RuntimeError) as error:
        if not (is_out_of_memory(error) or "start new thread" in str(error)):
            raise YolotuneError(f"Staging failed: {error}", "Check the source's images, and run it again.") from error
        raise _failure(out, error) from None
    result.seconds = time.perf_counter() - start
    return result


def stage_sample(job: Job, out: str, threads: int) -> Staged:
    """Stage a scratch view, for a sweep's child process."""
    return stage(resolve(str(job.data), job.task), job, Path(out), threads, scratch=True)

"""Writes a copy of a dataset, resized to what a job can use."""

import contextlib
import itertools
import math
import os
import shutil
import sqlite3
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

import cv2
from filelock import FileLock

from yolotune import storage
from yolotune.dataset import listing, manifest
from yolotune.dataset.layout import Layout, resolve
from yolotune.dataset.resize import Recipe, encode
from yolotune.dataset.view import data_yaml
from yolotune.domain.errors import InputError, YolotuneError
from yolotune.domain.job import Job
from yolotune.domain.units import size

_LOCK, _UNREADABLE, _PARTIAL = ".lock", "unreadable.txt", ".partial"
_MEASURED = 32


@dataclass
class Staged:
    data: str
    """What to pass as `data=`."""
    images: int = 0
    written: int = 0
    removed: int = 0
    unreadable: int = 0
    """Each is named, with its reason, in `unreadable.txt` beside the copy."""
    bytes: int = 0
    seconds: float = 0.0
    psnr: float | None = None
    """Decibels against the lossless copy, over the first images that were encoded."""
    examples: list[str] = field(default_factory=list)


def _check_destination(layout: Layout, out: Path) -> None:
    if source := layout.overlap(out):
        raise InputError(f"{out} overlaps the dataset at {source}.", "Stage to a folder outside the dataset.")
    if out.is_file() or (out.is_dir() and not (out / manifest.NAME).exists() and set(os.listdir(out)) - {_LOCK}):
        raise InputError(f"{out} already holds something that yolotune did not stage.", "Choose a new or empty folder.")


def _sources(layout: Layout) -> Iterator[tuple[str, str]]:
    """Each image, and its path in the copy without a suffix."""
    for split, places in layout.splits.items():
        base = os.path.commonpath([p if p.is_dir() else p.parent for p in places]) + os.sep
        for path in listing.images(layout, split):
            inner = os.path.splitdrive(os.path.normpath(path).removeprefix(base))[1].lstrip(os.sep)
            inner = os.path.splitext(inner)[0]
            if not layout.classify:  # Ultralytics would skip a hidden folder, and look for labels beside any `images`
                inner = os.sep.join(f"_{p}" if p[0] == "." or p == "images" else p for p in inner.split(os.sep))
            yield path, os.path.join(split, inner) if layout.classify else os.path.join("images", split, inner)


def _check_space(layout: Layout, recipe: Recipe, out: Path, images: int, pool: ThreadPoolExecutor) -> None:
    def staged_bytes(path: str) -> int:
        try:
            return len(encode(path, recipe).content)
        except Exception:  # reported when its turn comes
            return 0

    first = itertools.islice(_sources(layout), 0, None, max(1, images // 8))
    sizes = list(pool.map(staged_bytes, [path for path, _ in itertools.islice(first, max(1, min(8, images // 64)))]))
    need, free = 1.1 * images * (fmean(sizes) + 4096), shutil.disk_usage(out).free
    if need > free:
        raise InputError(f"The copy needs about {size(need)} and {out} has {size(free)} free.", "Choose a larger disk.")


def _stamp(path: str, layout: Layout, recipe: Recipe) -> str:
    stamps: list[Any] = [recipe]
    for file in (path,) if layout.classify else (path, listing.label_path(path)):
        with contextlib.suppress(OSError):
            status = os.stat(file)
            stamps.append((status.st_size, status.st_mtime_ns))
    return storage.digest(stamps)


def _remove(target: Path) -> None:
    for path in (target, target.with_suffix(".npy"), Path(listing.label_path(str(target)))):
        path.unlink(missing_ok=True)


def _copy(source: str, stem: Path, layout: Layout, recipe: Recipe, measure: bool) -> tuple[Path, float | None] | str:
    """The new file and its squared error, or why the source cannot be read."""
    try:
        encoded = encode(source, recipe, measure)
        label = Path(listing.label_path(source))
        text = label.read_bytes() if not layout.classify and label.is_file() else None
    except Exception as error:
        return f"{source}: {error}"
    target = stem.with_name(stem.name + (encoded.suffix or Path(source).suffix))
    for path, content in ((Path(listing.label_path(str(target))), text), (target, encoded.content)):
        if content is not None:
            path.parent.mkdir(parents=True, exist_ok=True)
            partial = path.with_name(path.name + _PARTIAL)
            partial.write_bytes(content)
            partial.replace(path)
    return target, encoded.squared_error


def _refresh(layout: Layout, recipe: Recipe, out: Path, threads: int, progress: Callable[[int, int], None]) -> Staged:
    result, errors = Staged(str(out if layout.classify else out / "data.yaml")), []
    total = sum(1 for _ in _sources(layout))
    if not total:
        raise InputError(f"There are no images in {layout.data}.", "Check its `train:` and `val:` entries.")
    pending: deque[tuple[str, str, Future[tuple[Path, float | None] | str]]] = deque()
    with (
        contextlib.closing(manifest.Manifest(out)) as files,
        (out / _UNREADABLE).open("w", encoding="utf-8", errors="backslashreplace") as unreadable,
        ThreadPoolExecutor(threads) as pool,
    ):

        def count(target: Path | None) -> None:
            result.images += target is not None
            result.bytes += target.stat().st_size if target else 0
            progress(result.images + result.unreadable, total)

        def collect() -> None:
            stem, stamp, future = pending.popleft()
            if isinstance(outcome := future.result(), str):
                print(outcome, file=unreadable)
                result.unreadable += 1
                result.examples = [*result.examples, outcome][:5]
                files.record(stem, None, None)
                return count(None)
            result.written += 1
            errors.extend([outcome[1]] if outcome[1] is not None else [])
            files.record(stem, stamp, outcome[0])
            return count(outcome[0])

        if (missing := total - files.finished()) > 0:
            _check_space(layout, recipe, out, missing, pool)
        for source, wanted in _sources(layout):
            stem, stamp = files.claim(wanted, source), _stamp(source, layout, recipe)
            old_stamp, old = files.previous(stem)
            if old and old_stamp == stamp and old.exists():
                count(old)
                continue
            if old:
                _remove(old)
            pending.append(
                (stem, stamp, pool.submit(_copy, source, out / stem, layout, recipe, len(errors) < _MEASURED))
            )
            if len(pending) > 4 * threads:
                collect()
        while pending:
            collect()
        for gone in files.drop_unseen():
            _remove(gone)
            result.removed += 1
    if result.written or result.removed:  # older releases would miss a label that changed and kept its size
        for cache in out.rglob("*.cache"):
            cache.unlink()
    if not result.unreadable:
        (out / _UNREADABLE).unlink()
    if any(errors):
        result.psnr = 10 * math.log10(255**2 / fmean(errors))
    return result


def stage(
    layout: Layout,
    job: Job,
    out: Path,
    threads: int,
    lossless: bool = False,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> Staged:
    """Bring `out` up to date with the source. `data.yaml` appears last, so a partial copy cannot be trained on."""
    start, out = time.perf_counter(), out.expanduser().resolve()
    _check_destination(layout, out)
    cv2.setNumThreads(0)  # one image for each core scales better than one image on all of them
    try:
        out.mkdir(parents=True, exist_ok=True)
        with FileLock(out / _LOCK):
            result = _refresh(
                layout, Recipe(job.sizing, lossless, layout.extra.get("channels", 3)), out, threads, progress
            )
            if layout.classify:  # a class's index is its folder's place in the list, so empty ones count
                for split, name in itertools.product(layout.splits, layout.names.values()):
                    (out / split / name).mkdir(parents=True, exist_ok=True)
            else:
                storage.write_atomically(out / "data.yaml", data_yaml(layout, None, list(layout.splits)))
    except (OSError, sqlite3.Error) as error:
        raise YolotuneError(
            f"Cannot write the copy in {out}: {error}.", "Make room there and run it again to resume."
        ) from None
    result.seconds = time.perf_counter() - start
    return result


def stage_sample(job: dict[str, Any], out: str, threads: int) -> Staged:
    """Stage a scratch view, for a sweep's child process."""
    view = storage.load(Job, job)
    return stage(resolve(str(view.data), view.task), view, Path(out), threads)

"""Describes a dataset from one pass over its file names and a seeded random sample of its images."""

import contextlib
import hashlib
import heapq
import io
import math
import os
import time
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean, median
from typing import Any

from PIL import Image

from yolotune.dataset import listing
from yolotune.dataset.inspection import Item, inspect, inspect_image
from yolotune.dataset.layout import Layout
from yolotune.domain import records
from yolotune.domain.errors import InputError
from yolotune.domain.job import Dataset, Job
from yolotune.store import staged_copies

_SAMPLE, _FEWEST, _DENSEST = 1024, 24, 16
_FIXED_SAMPLE, _FIXED_LABELS = 64, 20_000  # in a fixed-size sample: images opened, and label sizes read


@dataclass(frozen=True)
class Sample:
    layout: Layout
    dataset: Dataset
    train: tuple[Item, ...]
    val: tuple[Item, ...]
    densest: tuple[Item, ...]
    val_split: str = "val"


def _keep(heap: list[tuple[int, str]], size: int, entry: tuple[int, str]) -> None:
    if len(heap) < size:
        heapq.heappush(heap, entry)
    elif entry > heap[0]:
        heapq.heapreplace(heap, entry)


def _scan(
    paths: Iterable[str], root: str, label_seconds: float, most_labels: float = math.inf
) -> tuple[int, int, list[str], list[str]]:
    """Return the image count, a checksum of the names, a random sample, and the images with the largest label files.

    The sample is the names with the highest hashes, so it does not depend on the order in which they are listed.
    """
    count = checksum = 0
    chosen: list[tuple[int, str]] = []
    largest: list[tuple[int, str]] = []
    for path in paths:
        rank = int.from_bytes(hashlib.blake2b(os.fsencode(path.removeprefix(root)), digest_size=8).digest(), "big")
        count, checksum = count + 1, checksum + rank
        _keep(chosen, _SAMPLE, (rank, path))
        if label_seconds > 0 and count <= most_labels:
            start = time.perf_counter()
            with contextlib.suppress(OSError, ValueError):
                _keep(largest, 4 * _DENSEST, (os.stat(listing.label_path(path)).st_size, path))
            label_seconds -= time.perf_counter() - start
    return count, checksum, [p for _, p in sorted(chosen, reverse=True)], [p for _, p in sorted(largest, reverse=True)]


def _fraction(job: Job, layout: Layout, split: str) -> Iterable[str]:
    """Return the images that `fraction=` keeps: the first by name, or an even spread for classification."""
    share: Any = job.arg("fraction")
    shares = share if isinstance(share, list) else [share]
    index = ("train", "val", "test").index(split)
    share = shares[index] if index < len(shares) else 1
    if share == 1:
        return listing.images(layout, split)
    paths = sorted(listing.images(layout, split))
    count = min(len(paths), int(share) if share > 1 else max(1, round(len(paths) * share)))
    return [paths[i * len(paths) // count] for i in range(count)] if layout.classify else paths[:count]


def _inspect(paths: list[str], layout: Layout, job: Job, seconds: float) -> list[Item]:
    deadline, items = time.perf_counter() + seconds, []
    for path in paths:
        item = inspect(path, layout, job.task, job.arg("single_cls"))
        items.append(inspect_image(path) if item.problem and job.own_dataset else item)  # its labels may have any form
        if len(items) >= _FEWEST and time.perf_counter() > deadline:
            break
    return items


def _usable(items: list[Item], split: str, layout: Layout) -> tuple[Item, ...]:
    places = ", ".join(map(str, layout.splits[split]))
    if not items:
        hint = "Put them in one folder for each class." if layout.classify else f"Correct `{split}:` in {layout.data}."
        raise InputError(f"There are no {split} images in {places}.", hint)
    usable = tuple(item for item in items if not item.problem)
    if not usable:
        raise InputError(
            f"All {len(items)} {split} images checked are corrupt or wrongly labelled. "
            f"The first is {items[0].problem}.",
            "Correct those files, or use a model for the task that the labels describe.",
        )
    return usable


def _check_labels(items: tuple[Item, ...], task: str, layout: Layout) -> None:
    labelled = [item for item in items if item.labels]
    if not labelled:
        tried, kind = listing.label_file(layout, items[0].path), ".png" if layout.maps else ".txt"
        raise InputError(
            f"None of {len(items)} training images has labels; {tried} is one place tried.",
            f"Put one {kind} for each image in a `{layout.maps or 'labels'}` folder that mirrors `images`.",
        )
    outlined = task in {"segment", "obb", "semantic"} and not layout.maps
    if outlined and (boxed := next((item for item in labelled if not item.polygons), None)):
        raise InputError(
            f"{listing.label_path(boxed.path)} holds boxes, and the task {task} needs polygons.",
            "Use a detection model, or a dataset for this task.",
        )


def _time_reading(paths: list[str], seconds: float, channels: int) -> tuple[float, float]:
    """Measure the seconds to read one file, and to decode one pixel."""
    reads, decodes, deadline = [], [], time.perf_counter() + seconds
    for path in paths[:16]:
        with contextlib.suppress(Exception):  # corrupt files are counted elsewhere
            start = time.perf_counter()
            with open(path, "rb") as file:
                raw = file.read()
            read = time.perf_counter()
            with Image.open(io.BytesIO(raw)) as image:
                opened = time.perf_counter()
                image.load()
                pages = getattr(image, "n_frames", 1) if channels > 3 else 1  # a TIFF's bands; `load` reads one
                decodes.append(pages * (time.perf_counter() - opened) / (image.width * image.height))
            reads.append(read - start)
        if reads and time.perf_counter() > deadline:
            break
    return (fmean(reads), median(decodes)) if reads else (Dataset.read_seconds, 1e-8)


def npy_path(image: str) -> str:
    return os.path.splitext(image)[0] + ".npy"


def describe(layout: Layout, job: Job, seconds: float | None = 2.0) -> Sample:
    """Sample the dataset, check the sample, and return it with the dataset's statistics.

    `seconds` limits each kind of work that opens files, so slow storage gives a smaller sample. With None, the sample
    is small, has a fixed size, and is the same each time.
    """
    root, split = str(layout.root), job.arg("split")
    most, most_labels = (_FIXED_SAMPLE, _FIXED_LABELS) if seconds is None else (_SAMPLE, math.inf)
    timing, seconds = (0.0, math.inf) if seconds is None else (seconds / 4, seconds)
    label_seconds = 0 if layout.classify or layout.maps else 5 * seconds
    count, checksum, chosen, largest = _scan(_fraction(job, layout, "train"), root, label_seconds, most_labels)
    val_count, val_checksum, val_chosen, _ = _scan(_fraction(job, layout, split), root, 0)
    read, decode = _time_reading(chosen, timing, layout.channels)
    checked = _inspect(chosen[:most], layout, job, seconds)
    train = _usable(checked, "train", layout)
    val = _usable(_inspect(val_chosen[: most // 8], layout, job, seconds / 4), split, layout)
    dense = {item.path: item for item in (*train, *_inspect(largest, layout, job, seconds / 4)) if not item.problem}
    densest = tuple(sorted(dense.values(), key=lambda item: -item.labels)[:_DENSEST])
    if not job.own_dataset:
        _check_labels(densest + train, job.task, layout)
    pixels = fmean(item.width * item.height for item in train)
    dataset = Dataset(
        train_images=count,
        val_images=val_count,
        root=root,
        train=tuple(map(str, layout.splits["train"])),
        val=tuple(map(str, layout.splits[split])),
        classes=len(layout.names),
        fingerprint=records.digest(checksum, val_checksum, layout.names, layout.extra, checked[:_FEWEST]),
        sampled=len(checked),
        corrupt=len(checked) - len(train),
        missing_labels=sum(item.label == "missing" for item in train),
        empty_labels=sum(item.label == "empty" for item in train),
        npy_files=sum(os.path.exists(npy_path(item.path)) for item in train),
        long_side=median(max(item.width, item.height) for item in train),
        aspect_ratio=fmean(min(item.width, item.height) / max(item.width, item.height) for item in train),
        mean_pixels=pixels,
        mean_file_bytes=fmean(item.file_bytes for item in train),
        mean_labels=fmean(item.labels for item in train),
        max_labels=densest[0].labels,
        read_seconds=read,
        decode_seconds=decode * pixels,
        channels=layout.channels,
        shrunk_to=staged_copies.shrunk_to(layout.places),
        has_polygons=any(item.polygons for item in train),
    )
    return Sample(layout, dataset, train, val, densest, split)

"""Reads the source dataset for staging: names its images in the copy, detects changes, and refuses an overlap."""

import contextlib
import functools
import os
from collections.abc import Iterator
from pathlib import Path

from yolotune.dataset import listing
from yolotune.dataset.layout import Layout
from yolotune.dataset.staging.folder import content_hash
from yolotune.dataset.staging.resize import Recipe
from yolotune.domain import records
from yolotune.domain.errors import InputError, YolotuneError


class Changed(YolotuneError):
    def __init__(self, place: object) -> None:
        super().__init__(
            f"The source changed while it was being staged, at {place}.",
            "Check that its disk is still there, and run it again: it goes on where it stopped.",
        )


def _within(path: str, folder: str) -> bool:
    return os.path.normcase(os.path.join(path, "")).startswith(os.path.normcase(os.path.join(folder, "")))


def check_apart(layout: Layout, out: Path, our_folder: bool) -> None:
    """Refuse an `out` that holds anything the source reads, or that lies in a folder which it reads from.

    `our_folder` lets our cache or scratch lie under a folder of loose images, such as $HOME.
    """

    def refuse(place: object) -> InputError:
        return InputError(f"{out} overlaps the dataset at {place}.", "Stage to a folder outside the dataset.")

    @functools.lru_cache(1024)
    def check(path: str, searched: bool = True) -> None:
        real = os.path.realpath(path)
        if _within(real, str(out)) or (_within(str(out), real) and (searched or not our_folder)):
            raise refuse(path)

    if place := layout.overlap(out):
        raise refuse(place)
    if _within(os.path.realpath(layout.data), str(out)):
        raise refuse(layout.data)
    found = False
    for split in layout.splits:
        for image in listing.images(layout, split, visit=check):
            found = True
            for file in (image,) if layout.classify else (image, listing.label_file(layout, image)):
                check(os.path.dirname(file), False)
                if os.path.islink(file):
                    check(os.path.dirname(os.path.realpath(file)), False)
    if not found:
        raise InputError(f"There are no images in {layout.data}.", "Check its `train:` and `val:` entries.")


def named_images(layout: Layout) -> Iterator[tuple[str, str]]:
    """Yield each image's path in the copy, without a suffix, and its source path. Several may share the first."""
    for split, places in layout.splits.items():
        base = os.path.commonpath([p if p.is_dir() else p.parent for p in places]) + os.sep
        for path in listing.images(layout, split):
            inner = os.path.splitdrive(os.path.normpath(path).removeprefix(base))[1].lstrip(os.sep)
            inner = os.path.splitext(inner)[0]
            if not layout.classify:  # Ultralytics would skip a hidden folder, and look for labels beside any `images`
                inner = os.sep.join(f"_{p}" if p[0] == "." or p == "images" else p for p in inner.split(os.sep))
            yield os.path.join(split, inner) if layout.classify else os.path.join("images", split, inner), path


def needed_folders(layout: Layout) -> list[str]:
    """Return the folders that must exist even when empty. A class's index is its folder's position in the list."""
    if not layout.classify:
        return [os.path.join("images", split) for split in layout.splits]
    classes = (
        os.path.join(split, entry.name)
        for split, (place,) in layout.splits.items()
        for entry in place.iterdir()
        if entry.is_dir()
    )
    return [*layout.splits, *sorted(classes)]


def label(image: str, layout: Layout) -> bytes | None:
    file = listing.label_file(layout, image)
    return None if layout.classify or not os.path.isfile(file) else Path(file).read_bytes()


def _sizes_and_times(*files: str) -> Iterator[tuple[int, int]]:
    for file in files:
        with contextlib.suppress(OSError):
            status = os.stat(file)
            yield status.st_size, status.st_mtime_ns


def stamp(image: str, text: bytes | None, recipe: Recipe) -> str:
    """Return a hash that changes when the image, its label or the recipe changes.

    The label is hashed by content: a corrected class keeps the file's size, and exports often give all files one date.
    """
    return records.digest(recipe, list(_sizes_and_times(image)), text if text is None else content_hash(text))


def stamp_in_version_1(image: str, layout: Layout, recipe: Recipe) -> str:
    files = (image,) if layout.classify else (image, listing.label_path(image))
    return records.digest([recipe, *_sizes_and_times(*files)])

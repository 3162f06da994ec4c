"""Lists a split's images as Ultralytics does, one at a time, so that memory does not grow with the dataset."""

import os
import zlib
from collections.abc import Iterator
from pathlib import Path

from yolotune.dataset.layout import Layout
from yolotune.domain.errors import InputError

SUFFIXES = frozenset(
    {"avif", "bmp", "dng", "heic", "heif", "jp2", "jpeg", "jpg", "mpo", "pfm", "png", "tif", "tiff", "webp"}
)
_IMAGES, _LABELS = f"{os.sep}images{os.sep}", f"{os.sep}labels{os.sep}"


def label_path(image: str) -> str:
    return _LABELS.join(image.rsplit(_IMAGES, 1)).rsplit(".", 1)[0] + ".txt"


def _walk(folder: str, hidden: bool, above: frozenset[str] = frozenset()) -> Iterator[str]:
    real = os.path.realpath(folder)
    if real in above:  # a link back up the tree
        return
    try:
        entries = os.scandir(folder)
    except PermissionError:
        if above:
            return
        raise
    with entries:
        for entry in entries:
            if hidden or entry.name[0] != ".":
                # Asking whether an image is a folder would cost a stat for each link.
                if entry.name.rpartition(".")[2].lower() in SUFFIXES and not entry.is_dir(follow_symlinks=False):
                    yield entry.path
                elif entry.is_dir():
                    yield from _walk(entry.path, hidden, above | {real})


def _listed(file: Path) -> Iterator[str]:
    with file.open(encoding="utf-8-sig") as lines:
        for line in lines:
            path = line.rstrip("\n")
            if path.rpartition(".")[2].lower() in SUFFIXES:
                path = f"{file.parent}{os.sep}{path[2:]}" if path.startswith("./") else path
                yield os.path.join(os.getcwd(), path).replace("/", os.sep)


def _classified(layout: Layout, split: str) -> Iterator[str]:
    for folder in sorted(entry for entry in layout.splits[split][0].iterdir() if entry.is_dir()):
        for path in _walk(str(folder), hidden=True):
            if not layout.unsplit or (zlib.crc32(os.fsencode(path)) % 5 == 0) == (split == "val"):
                yield path


def images(layout: Layout, split: str) -> Iterator[str]:
    for place in layout.splits[split]:
        try:
            if layout.classify:
                yield from _classified(layout, split)
            else:
                yield from _walk(str(place), hidden=False) if place.is_dir() else _listed(place)
        except UnicodeDecodeError:
            raise InputError(f"The image list {place} is not UTF-8 text.", "Save it as UTF-8.") from None
        except OSError as error:
            raise InputError(f"Cannot list {place}: {error.strerror}.", "Check its permissions.") from None


def class_folder(layout: Layout, split: str, image: str) -> str:
    return Path(image).relative_to(layout.splits[split][0]).parts[0]

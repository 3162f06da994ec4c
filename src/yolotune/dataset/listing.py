"""Lists a split's images as Ultralytics does, one at a time, so that memory does not grow with the dataset."""

import os
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

from yolotune.dataset.layout import DEPTH, Layout
from yolotune.domain import errors
from yolotune.domain.errors import InputError
from yolotune.inputs import features

Visit = Callable[[str], None]
_IMAGES = f"{os.sep}images{os.sep}"


def label_path(image: str, folder: str = "labels", suffix: str = ".txt") -> str:
    return f"{os.sep}{folder}{os.sep}".join(image.rsplit(_IMAGES, 1)).rsplit(".", 1)[0] + suffix


def label_file(layout: Layout, image: str) -> str:
    """Return the label file that Ultralytics reads. If there is none, return the first path that it tries."""
    if not layout.maps:
        return label_path(image)
    others = ["npy"] if layout.maps == DEPTH else sorted(features.image_suffixes())
    places = [label_path(image, layout.maps, f".{suffix}") for suffix in ("png", *others)]
    return next(filter(os.path.isfile, places), places[0])


def label_in_a_copy(layout: Layout, image: str, suffix: str) -> str:
    """Return the label's path in one of our copies. There, the folder of masks is always called `masks`."""
    return label_path(image, {None: "labels", DEPTH: DEPTH}.get(layout.maps, "masks"), suffix)


def is_image(name: str) -> bool:
    return name.rpartition(".")[2].lower() in features.image_suffixes()


def _walk(folder: str, hidden: bool, visit: Visit, above: frozenset[str] = frozenset()) -> Iterator[str]:
    real = os.path.realpath(folder)
    if real in above:  # a link back up the tree
        return
    visit(folder)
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
                if is_image(entry.name) and not entry.is_dir(follow_symlinks=False):
                    yield entry.path
                elif entry.is_dir(follow_symlinks=False) or (entry.is_symlink() and os.path.isdir(entry)):
                    yield from _walk(entry.path, hidden, visit, above | {real})
                elif entry.is_symlink():
                    visit(entry.path)


def _listed(file: Path) -> Iterator[str]:
    with file.open(encoding="utf-8-sig") as lines:
        for line in lines:
            path = line.rstrip("\n")
            if is_image(path):
                path = f"{file.parent}{os.sep}{path[2:]}" if path.startswith("./") else path
                yield os.path.join(os.getcwd(), path).replace("/", os.sep)


def _classified(layout: Layout, split: str, visit: Visit) -> Iterator[str]:
    for folder in sorted(entry for entry in layout.splits[split][0].iterdir() if entry.is_dir()):
        for path in _walk(str(folder), True, visit):
            if not layout.unsplit or (zlib.crc32(os.fsencode(path)) % 5 == 0) == (split == "val"):
                yield path


def images(layout: Layout, split: str, visit: Visit = lambda path: None) -> Iterator[str]:
    """Yield the split's image paths. Call `visit` on each folder searched, and each link that may later lead to one."""
    for place in layout.splits[split]:
        try:
            if layout.classify:
                yield from _classified(layout, split, visit)
            else:
                yield from _walk(str(place), False, visit) if place.is_dir() else _listed(place)
        except UnicodeDecodeError:
            raise InputError(f"The image list {place} is not UTF-8 text.", "Save it as UTF-8.") from None
        except OSError as error:
            raise InputError(f"Cannot list {place}: {error.strerror}.", errors.remedy(error)) from None


def class_folder(layout: Layout, split: str, image: str) -> str:
    return Path(image).relative_to(layout.splits[split][0]).parts[0]

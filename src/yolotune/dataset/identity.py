"""Hashes of a dataset that stay the same when it is moved."""

import contextlib
import os
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from yolotune.dataset import listing
from yolotune.dataset.layout import Layout
from yolotune.domain import records

_THREADS, _CHUNK = 8, 500  # for network storage, where each file is a wait


def _contents(layout: Layout, images: list[str]) -> str:
    found: list[int] = []
    for image in images:
        with contextlib.suppress(OSError):  # Ultralytics reports it, or takes the image for a background
            found.append(os.path.getsize(image))
            if not (layout.classify or layout.maps):
                found.append(zlib.crc32(Path(listing.label_file(layout, image)).read_bytes()))
    return records.digest(found)


def names_and_contents(layout: Layout, split: str) -> tuple[str, str]:
    """Return a hash of the classes and the images' names, and one of the labels and the images' sizes."""
    root, splits = str(layout.root), [sorted(listing.images(layout, each)) for each in ("train", split)]
    names = [[image.removeprefix(root).replace(os.sep, "/") for image in each] for each in splits]
    chunks = (each[start : start + _CHUNK] for each in splits for start in range(0, len(each), _CHUNK))
    with ThreadPoolExecutor(_THREADS) as threads:
        contents = list(threads.map(lambda images: _contents(layout, images), chunks))
    return records.digest(layout.names, names), records.digest(contents)

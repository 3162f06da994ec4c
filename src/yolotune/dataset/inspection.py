"""Checks one image and its label by Ultralytics' rules, without repairing either."""

import os
import warnings
from dataclasses import dataclass, replace
from typing import Literal

from PIL import Image, UnidentifiedImageError

from yolotune.dataset.layout import Layout
from yolotune.dataset.listing import label_file
from yolotune.inputs import features

_NEEDS_PLUGIN = (".heic", ".heif", ".avif")


@dataclass(frozen=True)
class Item:
    path: str
    label: Literal["found", "missing", "empty"] = "found"
    problem: str | None = None
    """Why Ultralytics would skip it as corrupt."""
    width: int = 0
    height: int = 0
    file_bytes: int = 0
    labels: int = 0
    polygons: bool = False


def image_size(path: str) -> tuple[int, int]:
    """Return the image's width and height. Raise if Ultralytics would call the image corrupt."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            image = Image.open(path)
        except UnidentifiedImageError:
            if path.lower().endswith(_NEEDS_PLUGIN):  # only the trainer has the decoder: assume a phone's photo
                return 4032, 3024
            raise
        with image:
            image.verify()
    if min(image.size) < 10 or str(image.format).lower() not in features.image_formats():
        raise ValueError(f"a {image.width}×{image.height} {image.format} image")
    return image.size


def _box(row: list[float]) -> list[float]:
    xs, ys = row[1::2], row[2::2]
    if len(xs) != len(ys):
        raise ValueError("a polygon with an odd number of coordinates")
    return [row[0], (min(xs) + max(xs)) / 2, (min(ys) + max(ys)) / 2, max(xs) - min(xs), max(ys) - min(ys)]


def _check_rows(rows: list[list[float]], layout: Layout, task: str, single_class: bool) -> bool:
    """Return whether the labels are polygons. Raise if Ultralytics would call them corrupt."""
    points, dims = layout.extra.get("kpt_shape") or (0, 0)
    columns = 5 + points * dims
    if task != "pose":
        rows, columns = [row[:5] if len(row) == columns else row for row in rows], 5
    polygons = task != "pose" and any(len(row) > 6 for row in rows)
    if polygons:
        if any(len(row) == 5 for row in rows):
            raise ValueError("boxes mixed with polygons")
        rows = [_box(row) for row in rows]
    for row in rows:
        if len(row) != columns:
            raise ValueError(f"{len(row)} columns where {task} labels have {columns}")
        coordinates = row[5::dims] + row[6::dims] if task == "pose" else row[1:]
        if not all(value <= 1.01 for value in coordinates):
            raise ValueError("coordinates above 1; they must be shares of the image's size")
        if min(row) < -0.01 or min(row[3:5]) < 0:
            raise ValueError("negative values")
        if not row[0].is_integer() or (row[0] >= len(layout.names) and not single_class):
            raise ValueError(f"class {row[0]:g}, where the names run from 0 to {len(layout.names) - 1}")
    return polygons


def inspect_image(path: str) -> Item:
    """Check an image without reading its labels."""
    try:
        return Item(path, "found", None, *image_size(path), os.path.getsize(path), labels=1)
    except Exception as error:  # Pillow's decoders raise many kinds
        return Item(path, problem=f"{path}: {error}")


def inspect(path: str, layout: Layout, task: str, single_class: bool = False) -> Item:
    item = inspect_image(path)
    if item.problem or layout.classify:
        return item
    label = label_file(layout, path)
    if not os.path.isfile(label):
        return replace(item, label="missing", labels=0)
    if layout.maps:
        return item
    try:
        with open(label, encoding="utf-8-sig") as lines:
            rows = [[float(word) for word in line.split()] for line in lines if line.strip()]
        polygons = _check_rows(rows, layout, task, single_class)
    except (OSError, ValueError) as error:
        return Item(path, problem=f"{label}: {error}")
    return replace(item, label="found" if rows else "empty", labels=len(rows), polygons=polygons)

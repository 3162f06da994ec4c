"""Resamples, warps and draws polygon labels with less work, to the same bits."""

import functools
from typing import Any

import cv2
import numpy as np

from yolotune.training.accelerations import Unavailable
from yolotune.training.accelerations.shortcuts import InTheLoader, Shortcuts
from yolotune.training.compat import polygons
from yolotune.training.overrides import override
from yolotune.training.switch import Switch
from yolotune.training.usercode.dependencies import Code, Dependencies


@functools.lru_cache(1024)
def _positions(corners: int, points: int) -> tuple[Any, Any]:
    """Return where a closed polygon's new points and its corners lie along its outline, counted in edges."""
    of_corners = np.arange(corners + 1.0)
    if points <= corners + 1:
        return np.linspace(0, corners, points), of_corners
    return np.sort(np.append(np.linspace(0, corners, points - corners - 1), of_corners)), of_corners


def _resampled(given: list[Any], points: int) -> list[Any]:
    planes = np.empty((len(given), 2, points), np.float32)  # later steps work on x and y apart
    for polygon, (x, y) in zip(given, planes, strict=True):
        if len(polygon) == points:
            x[:], y[:] = polygon.T
        else:
            corners = np.concatenate([polygon, polygon[:1]], dtype=np.float64).view(np.complex128)[:, 0]
            outline = np.interp(*_positions(len(polygon), points), corners)
            x[:], y[:] = outline.real, outline.imag
    return list(planes.transpose(0, 2, 1))


def _warped(given: Any, matrix: Any, size: tuple[int, int], clip: bool) -> tuple[Any, Any]:
    """Return the polygons' visible boxes, and the polygons. Only those that cross the border are handled one by one."""
    points = np.ones((*given.shape[:2], 3), given.dtype)
    points[..., 0], points[..., 1] = given[..., 0], given[..., 1]
    moved = (points.reshape(-1, 3) @ matrix.T).T
    planes = np.divide(moved[:2], moved[2], order="C").reshape(2, *given.shape[:2])
    low, high = planes.min(2).T, planes.max(2).T
    boxes, hidden = np.hstack([low, high]), ((high < 0) | (low > size)).any(1)
    for index in np.flatnonzero(~hidden & ~((low >= 0) & (high <= size)).all(1)):
        boxes[index] = polygons.visible_box(planes[:, index].T, size)
    boxes[hidden] = 0
    if clip:
        planes.clip(boxes.T[:2, :, None], boxes.T[2:, :, None], out=planes)
    return boxes, planes.transpose(1, 2, 0)


def _drawn(shape: tuple[int, int], given: Any, color: int, ratio: int) -> Any:
    """Draw and shrink only the part of the canvas that the polygon covers, in whole pixels of the small mask."""
    (height, width), pairs = shape, np.ascontiguousarray(given, np.int32).view(np.int64).ravel()
    moves = np.concatenate([[True], pairs[1:] != pairs[:-1]])  # most points fall on the pixel of the one before
    corners = pairs[moves].view(np.int32).reshape(-1, 2)
    x, y, across, down = cv2.boundingRect(corners)
    left, right = max(0, x // ratio), (min(x + across, width) - 1) // ratio + 1
    top, bottom = max(0, y // ratio), (min(y + down, height) - 1) // ratio + 1
    if len(given) != 1 or height % ratio or width % ratio or right <= left or bottom <= top:
        return polygons.mask_of(shape, given, color, ratio)
    mask, part = np.zeros((height // ratio, width // ratio), np.uint8), (ratio * (bottom - top), ratio * (right - left))
    mask[top:bottom, left:right] = polygons.mask_of(part, [corners - (ratio * left, ratio * top)], color, ratio)
    return mask


class _PolygonShortcuts(Shortcuts):
    """Takes the place of three methods: one of the dataset, and two of its transforms."""

    def __init__(self, dataset: Any) -> None:
        super().__init__(dataset)
        self._dataset, self._transforms = dataset, None
        override(dataset, "update_labels_info", self._with_instances)

    def _with_instances(self, label: Any) -> Any:
        dataset = self._dataset
        if not self.in_use:
            return type(dataset).update_labels_info(dataset, label)
        if self._transforms is not dataset.transforms:  # they are built anew when mosaic closes
            self._transforms = dataset.transforms
            for warp in polygons.warps(dataset):
                override(warp, "apply_segments", functools.partial(self._warp, warp))
            for formatter in polygons.formatters(dataset):
                override(formatter, "_format_segments", functools.partial(self._with_masks, formatter))
        return polygons.with_instances(dataset, label, self._resample)

    def _resample(self, given: list[Any], n: int) -> Any:
        return self.take("resample", lambda: _resampled(given, n), lambda: polygons.resampled(given, n))

    def _warp(self, warp: Any, given: Any, matrix: Any, size: tuple[int, int]) -> Any:
        plain = functools.partial(type(warp).apply_segments, warp, given, matrix, size)
        clip = not getattr(warp, "preserve_obb", False)
        return self.take("warp", lambda: _warped(given, matrix, size, clip), plain) if len(given) else plain()

    def _with_masks(self, formatter: Any, *args: Any) -> Any:
        if not self.in_use:
            return type(formatter)._format_segments(formatter, *args)
        return polygons.with_masks(formatter, self._draw, *args)

    def _draw(self, shape: tuple[int, int], given: Any, color: int = 1, downsample_ratio: int = 1) -> Any:
        args = shape, given, color, downsample_ratio
        return self.take("draw", lambda: _drawn(*args), lambda: polygons.mask_of(*args))


class Polygons(InTheLoader):
    results = "polygons"

    @staticmethod
    def attach(dataset: Any, mode: str) -> Switch | None:
        if not hasattr(dataset, "update_labels_info"):
            return None
        if reason := Dependencies(lambda: polygons.code_of(dataset)).reason():
            raise Unavailable(reason)
        return _PolygonShortcuts(dataset) if polygons.has_any(dataset) else None

    def depends_on(self) -> list[Code]:
        return [code for dataset in self.datasets() for code in polygons.code_of(dataset)]

    def unavailable(self) -> str | None:
        return None if self.shortcuts() else "the labels have no polygons."

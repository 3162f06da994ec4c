"""Turns a batch's labels into one table of fixed length. The work is done on the host, where the labels start."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from yolotune.training.accelerations.loss.grid import Grid

KEYS = ("batch_idx", "cls", "bboxes", "keypoints")
MASK_ROWS = 4
"""For masks, each group of this many rows belongs to one image and shares its prototypes. Larger groups pad more."""
_THINNEST = 2  # pixels; Ultralytics drops thinner rotated boxes


class Capacity(NamedTuple):
    """The sizes that a batch needs, or that its tensors are padded to."""

    rows: int
    pairs: int
    """The number of pairs of a label and an anchor inside it."""

    def holds(self, other: "Capacity") -> bool:
        return self.rows >= other.rows and self.pairs >= other.pairs


@dataclass(frozen=True)
class Rows:
    """The label table on the device. An image's labels are in consecutive rows, in their original order."""

    image: Any
    first: Any
    """The row of its image's first label."""
    source: Any
    """The label's index in the batch."""
    category: Any
    real: Any
    """False for padding, and for boxes that Ultralytics ignores."""
    box: Any
    reach: Any
    """The box in which the label may claim anchors. A tiny box is widened."""
    extra: Any
    """For masks, the box in mask pixels and its share of the image's area. For poses, the keypoints."""

    @classmethod
    def of(cls, table: Any, sides: int) -> "Rows":
        image, first, source, category, real = table[:, :5].long().T.contiguous()
        box, reach, extra = table[:, 5:].tensor_split([sides, 2 * sides], 1)
        return cls(image, first, source, category, real > 0, box, reach, extra)


def _corners(centres: Any, sizes: Any) -> Any:
    return np.hstack([centres - sizes / 2, centres + sizes / 2])


class Labels:
    """Builds the label table on the host.

    It uses float32 and Ultralytics' order of operations, because an anchor may lie exactly on a box's edge.
    """

    def __init__(
        self,
        lists: Mapping[str, Any],
        images: int,
        grid: Grid,
        tiny: tuple[float, float],
        mask_shape: tuple[int, int] | None = None,
    ) -> None:
        self._images, self._run = images, MASK_ROWS if mask_shape else 1
        size = np.array([grid.width, grid.height], np.float32)
        given = lists["bboxes"].astype(np.float32)
        centres, sizes, angles = given[:, :2] * size, given[:, 2:4] * size, given[:, 4:]
        rotated = bool(angles.shape[1])
        box = np.hstack([centres, sizes, angles]) if rotated else _corners(centres, sizes)
        kept = (sizes >= _THINNEST).all(1) | (not rotated)
        if not rotated:
            centres, sizes = (box[:, :2] + box[:, 2:]) / 2, box[:, 2:] - box[:, :2]
        sizes = np.where(sizes < tiny[0], np.float32(tiny[1]), sizes)
        reach = np.hstack([centres, sizes, angles]) if rotated else _corners(centres, sizes) if tiny[0] else box
        columns = [np.arange(len(box)), lists["cls"].ravel(), box.sum(1) > 0, box, reach]
        if mask_shape:
            shares = box / np.tile(size, 2)
            columns += [shares * np.array(mask_shape[::-1] * 2, np.float32), (shares[:, 2:] - shares[:, :2]).prod(1)]
        if "keypoints" in lists:
            points = lists["keypoints"].astype(np.float32)
            seen = points[..., 2:] if points.shape[-1] == 3 else np.ones_like(points[..., :1])
            columns.append(np.concatenate([points[..., :2] * size, seen], -1).reshape(len(box), -1))
        self._columns = np.column_stack(columns)[kept]
        self._image = lists["batch_idx"].ravel().astype(int)[kept]
        self._counts = np.bincount(self._image, minlength=images)
        self._lengths = -(-self._counts // self._run) * self._run
        self.needs = Capacity(int(self._lengths.sum()), self._most_pairs(sizes[kept], grid))

    @staticmethod
    def _most_pairs(sizes: Any, grid: Grid) -> int:
        """Return an upper bound on the pairs. A w by h box holds at most (w + 1)(h + 1) grid points at any angle."""
        levels = zip(grid.levels, grid.level_strides, strict=True)
        spans = (np.minimum((np.abs(sizes) / stride + 1 + grid.blur).prod(1), h * w) for (h, w), stride in levels)
        return int(sum(span.sum() for span in spans)) + 1

    def table(self, rows: int) -> Any:
        """Return the table, padded to `rows`. Padding cycles through the images, to spread its writes over memory."""
        table, starts = np.zeros((rows, 2 + self._columns.shape[1])), np.cumsum(self._lengths) - self._lengths
        table[:, 0] = np.arange(rows) // self._run % self._images
        table[: self.needs.rows, 0] = np.repeat(np.arange(self._images), self._lengths)
        table[:, 1] = np.minimum(starts, rows - 1)[table[:, 0].astype(int)]
        in_image = np.arange(len(self._image)) - (np.cumsum(self._counts) - self._counts)[self._image]
        table[starts[self._image] + in_image, 2:] = self._columns
        return table


def are_usual(lists: Mapping[str, Any], images: int) -> bool:
    """Return whether there are labels, all finite and in image order. Other batches go to Ultralytics' loss."""
    image, finite = lists["batch_idx"].ravel(), all(np.isfinite(values).all() for values in lists.values())
    return bool(len(image) and finite and (np.diff(image) >= 0).all() and 0 <= image[0] <= image[-1] < images)

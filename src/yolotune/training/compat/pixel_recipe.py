"""A record of the augmentations chosen for one image, so that its pixels can be computed later."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

GREY = 114  # Ultralytics' colour for whatever no image covers
PASTE, WARP, RECOLOUR, FLIP, FORMAT = range(5)
"""The steps, in the only order that a recipe can hold them. Only flips can come twice."""
_MARGIN = 2  # pixels that interpolation and its rounding may reach beyond a corner


class Box(NamedTuple):
    top: int
    left: int
    bottom: int
    right: int

    @property
    def shape(self) -> tuple[int, int]:
        return max(0, self.bottom - self.top), max(0, self.right - self.left)

    def within(self, other: "Box") -> "Box":
        return Box(*map(max, self[:2], other[:2]), *map(min, self[2:], other[2:]))

    def slices(self, top: int = 0, left: int = 0) -> tuple[slice, slice]:
        """Return this box as slices into an array whose top left corner is at (`top`, `left`)."""
        return slice(self.top - top, self.bottom - top), slice(self.left - left, self.right - left)


class Tile(NamedTuple):
    """The part of an image that shows on the canvas."""

    image: Any
    top: int
    left: int
    """With `top`, the position of the image's top left corner on the canvas."""
    shown: Box

    @property
    def pixels(self) -> Any:
        return self.image[self.shown.slices(self.top, self.left)]


@dataclass
class Recipe:
    """The augmentations chosen for one image.

    It replaces the image in Ultralytics' label code, which reads only `shape`.
    """

    tiles: list[Tile]
    canvas: tuple[int, int]
    shape: tuple[int, int, int]
    last_step: int = PASTE
    matrix: Any = None
    """The transform from the canvas to the output image."""
    perspective: bool = False
    gains: Any = None
    """The gains of hue, saturation and value."""
    upside_down: bool = False
    mirrored: bool = False
    to_rgb: bool = False

    @classmethod
    def of(cls, image: Any) -> "Recipe":
        return cls([Tile(image, 0, 0, Box(0, 0, *image.shape[:2]))], image.shape[:2], image.shape)

    def to_canvas(self) -> Any:
        """Return the matrix that maps a pixel of the output image, before its flips, to the canvas."""
        return np.eye(3) if self.matrix is None else np.linalg.inv(self.matrix.astype(float))

    def visible_tiles(self) -> list[Tile]:
        """Return the tiles, cropped to what the output image can show."""
        height, width, _ = self.shape
        x, y, depth = (self.to_canvas() @ [[0, width, 0, width], [0, 0, height, height], [1, 1, 1, 1]]).tolist()
        if min(depth) <= 0:  # the horizon is in the image
            return self.tiles
        x, y = ([value / divisor for value, divisor in zip(axis, depth, strict=True)] for axis in (x, y))
        reach = _MARGIN + math.ceil(max(max(x) - min(x), max(y) - min(y)) / min(height, width))
        seen = Box(int(min(y)) - reach, int(min(x)) - reach, int(max(y)) + reach, int(max(x)) + reach)
        cut = (tile._replace(shown=tile.shown.within(seen)) for tile in self.tiles)
        return [tile for tile in cut if all(tile.shown.shape)]

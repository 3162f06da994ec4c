"""Makes the staged copy of one image."""

import math
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from yolotune.dataset.verify import image_size
from yolotune.domain.job import Sizing


@dataclass(frozen=True)
class Recipe:
    sizing: Sizing
    lossless: bool = False
    channels: int = 3


@dataclass(frozen=True)
class Encoded:
    content: bytes
    suffix: str | None = None
    """None when the content is the source's, unchanged."""
    squared_error: float | None = None


def encode(path: str, recipe: Recipe, measure: bool = False) -> Encoded:
    """Raises for an image that Ultralytics could not read either."""
    width, height = image_size(path)
    raw = Path(path).read_bytes()
    if recipe.sizing.scale(max(width, height), min(width, height)) == 1 or recipe.channels not in (1, 3):
        return Encoded(raw)
    flags = cv2.IMREAD_GRAYSCALE if recipe.channels == 1 else cv2.IMREAD_COLOR
    image = cv2.imdecode(np.frombuffer(raw, np.uint8), flags)  # turned upright by its EXIF, as in training
    if image is None:  # a format that Ultralytics reads through Pillow, or a JPEG that it repairs
        return Encoded(raw)
    height, width = image.shape[:2]
    scale = recipe.sizing.scale(max(width, height), min(width, height))
    size = [math.ceil(side * scale) for side in (width, height)]
    if recipe.sizing.side == "long":  # Ultralytics' own rounding and filter, so it sees the very same pixels
        size = [min(side, recipe.sizing.pixels) for side in size]
    if min(size) < 10:  # Ultralytics would drop a sliver this thin
        return Encoded(raw)
    image = cv2.resize(image, size, interpolation=cv2.INTER_LINEAR if recipe.sizing.side == "long" else cv2.INTER_AREA)
    if recipe.lossless:
        return Encoded(cv2.imencode(".png", image)[1].tobytes(), ".png")
    options = [cv2.IMWRITE_JPEG_QUALITY, 95]
    if hasattr(cv2, "IMWRITE_JPEG_SAMPLING_FACTOR"):
        options += [cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444]
    content = cv2.imencode(".jpg", image, options)[1]
    error = cv2.norm(image, cv2.imdecode(content, flags), cv2.NORM_L2SQR) / image.size if measure else None
    return Encoded(content.tobytes(), ".jpg", error)

"""Makes the staged copy of one image."""

import errno
import io
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import Image, ImageOps

from yolotune.dataset.inspection import image_size
from yolotune.domain.job import Sizing
from yolotune.domain.out_of_memory import is_out_of_memory
from yolotune.inputs import features

# These errors concern one file. Any other error number is a problem with the machine, and must not drop an image.
_FILE_ERRNOS = {None, errno.ENOENT, errno.EACCES, errno.ELOOP, errno.EISDIR, errno.ENOTDIR, errno.EINVAL}
_JPEG_START, _JPEG_END = b"\xff\xd8", b"\xff\xd9"


class Unreadable(Exception):
    """Ultralytics would skip this image as corrupt."""


@dataclass(frozen=True)
class Recipe:
    sizing: Sizing
    lossless: bool = False
    channels: int = 3


@dataclass(frozen=True)
class Encoded:
    content: bytes
    suffix: str | None = None
    """The new file suffix, or None if the source image is kept at its own size."""
    squared_error: float | None = None
    sizes: tuple[tuple[int, int], tuple[int, int]] | None = None
    """The size before and after resizing, both after EXIF rotation. None if the image was not resized."""


def read(path: str) -> tuple[bytes, tuple[int, int]]:
    """Return the file's bytes and size in pixels. Add a missing JPEG end marker, or Ultralytics rewrites the copy."""
    try:
        size, raw = image_size(path), Path(path).read_bytes()
        if raw.startswith(_JPEG_START) and not raw.endswith(_JPEG_END):
            with Image.open(io.BytesIO(raw)) as image:
                image.load()  # raises if it is cut short
            raw += _JPEG_END
    except Exception as error:  # Pillow's decoders raise many kinds
        if is_out_of_memory(error):
            raise MemoryError from error
        if getattr(error, "errno", None) not in _FILE_ERRNOS:
            raise
        raise Unreadable(f"{path}: {error}") from None
    return raw, size


def _through_pillow(raw: bytes, grey: bool) -> Any:
    try:
        with Image.open(io.BytesIO(raw)) as image:
            upright = ImageOps.exif_transpose(image) or image
            return np.asarray(upright.convert("L")) if grey else np.asarray(upright.convert("RGB"))[..., ::-1].copy()
    except OSError:  # only the trainer has this format's plug-in
        return None


def _decode(raw: bytes, suffix: str, grey: bool, classify: bool) -> Any:
    """Decode the pixels as training sees them, rotation included, with Ultralytics' decoder for each format."""
    if suffix in {".avif", ".heic", ".heif"}:
        return _through_pillow(raw, grey) if features.turns_phone_photos_upright() else None
    data = np.frombuffer(raw, np.uint8)
    if suffix in {".tif", ".tiff"} and not (grey or classify):
        pages = cv2.imdecodemulti(data, cv2.IMREAD_UNCHANGED)[1]
        if len(pages) > 1:  # some releases stack the pages, and some take the first
            return None
        if pages and pages[0].ndim == 3:
            colour = pages[0][..., :3]
            return (colour >> 8).astype(np.uint8) if colour.dtype == np.uint16 else colour
    return cv2.imdecode(data, cv2.IMREAD_GRAYSCALE if grey else cv2.IMREAD_COLOR)


def staged_size(width: int, height: int, recipe: Recipe) -> tuple[int, int]:
    scale = recipe.sizing.scale(max(width, height), min(width, height))
    size = [math.ceil(side * scale) for side in (width, height)]
    if recipe.sizing.side == "long":  # Ultralytics' own rounding, so that it sees the very same pixels
        size = [min(side, recipe.sizing.pixels) for side in size]
    # Ultralytics would drop a sliver under 10 pixels, and neither JPEG nor PNG holds more than three bands.
    return (width, height) if min(size) < 10 or recipe.channels not in (1, 3) else (size[0], size[1])


def encode(path: str, recipe: Recipe, classify: bool = False, measure: bool = False) -> Encoded:
    raw, size = read(path)
    if staged_size(*size, recipe) == size:
        return Encoded(raw)
    grey = recipe.channels == 1
    image = _decode(raw, Path(path).suffix.lower(), grey, classify)
    if image is None or image.dtype != np.uint8:
        np.empty((*size, 8), np.uint8)  # OpenCV also returns nothing when memory runs out; this raises then
        return Encoded(raw)
    smooth = cv2.INTER_LINEAR if recipe.sizing.side == "long" else cv2.INTER_AREA
    sizes = (image.shape[1], image.shape[0]), staged_size(image.shape[1], image.shape[0], recipe)
    image = cv2.resize(image, sizes[1], interpolation=smooth)
    options = [cv2.IMWRITE_JPEG_QUALITY, 95]
    if hasattr(cv2, "IMWRITE_JPEG_SAMPLING_FACTOR"):
        options += [cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444]
    done, content = cv2.imencode(".png", image) if recipe.lossless else cv2.imencode(".jpg", image, options)
    if not done:
        raise MemoryError
    if recipe.lossless:
        return Encoded(content.tobytes(), ".png", sizes=sizes)
    error = None
    if measure and (decoded := cv2.imdecode(content, cv2.IMREAD_UNCHANGED)) is not None:
        error = cv2.norm(image, decoded, cv2.NORM_L2SQR) / image.size
    return Encoded(content.tobytes(), ".jpg", error, sizes)

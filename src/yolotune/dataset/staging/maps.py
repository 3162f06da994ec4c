"""Makes the staged copy of a label that has a value for each pixel: a semantic mask, or a depth map."""

import io
import math
from typing import Any

import cv2
import numpy as np
from PIL import Image

Size = tuple[int, int]
_ASPECT_TOLERANCE = 0.02  # Ultralytics skips a depth map if its log aspect ratio and its image's differ by more


def _resized(values: Any, sizes: tuple[Size, Size] | None, depth: bool) -> Any:
    """Resize a map like its image. Leave one whose shape does not fit, so that Ultralytics still skips it."""
    if not sizes:
        return values
    (width, height), own = sizes[0], values.shape[1::-1]
    fits = abs(math.log(own[0] / own[1] * height / width)) <= _ASPECT_TOLERANCE if depth else own == sizes[0]
    return cv2.resize(values, sizes[1], interpolation=cv2.INTER_NEAREST) if fits else values


def encode(content: bytes, suffix: str, sizes: tuple[Size, Size] | None, depth: bool) -> bytes:
    """Return the bytes of the staged map. Resizing takes the nearest pixel, so values are never blended.

    `sizes` holds the image's size in the source and in the copy, or is None if the image was not resized.
    """
    if not sizes and suffix in {".png", ".npy"}:
        return content
    out = io.BytesIO()
    try:
        if suffix == ".npy":
            values = np.load(io.BytesIO(content))
            np.save(out, _resized(values.astype(np.float32), sizes, depth).astype(values.dtype))
            return out.getvalue()
        with Image.open(io.BytesIO(content)) as image:
            values = np.asarray(image)
            small = _resized(values.astype(np.uint8) if image.mode == "1" else values, sizes, depth)
            copy = Image.fromarray(small.astype({"1": bool, "I": np.uint16}.get(image.mode, values.dtype)))
            if image.mode == "P":
                copy.putpalette(image.getpalette() or [])
        copy.save(out, "PNG")
    except (OSError, ValueError, IndexError, EOFError, SyntaxError):  # Ultralytics skips it, here as in the source
        return content
    return out.getvalue()

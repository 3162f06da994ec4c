"""Limits that the user sets in the environment."""

import os

from yolotune.domain.job import IMAGE_CACHE_BOUND
from yolotune.domain.units import parse_size

IMAGE_CACHE_SIZE = "YOLOTUNE_IMAGE_CACHE_SIZE"


def image_cache_bound() -> int:
    """The bytes that all caches of decoded images may take together."""
    given = os.environ.get(IMAGE_CACHE_SIZE)
    return parse_size(given, IMAGE_CACHE_SIZE) if given else IMAGE_CACHE_BOUND

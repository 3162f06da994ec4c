"""Says where each kind of file that yolotune keeps is stored."""

import os
from pathlib import Path

from yolotune.domain.job import IMAGE_CACHE_BOUND
from yolotune.domain.units import parse_size

IMAGE_CACHE_SIZE = "YOLOTUNE_IMAGE_CACHE_SIZE"
KINDS = {
    "images": "images/{}",
    "scans": "scans/{}.sqlite",
    "staged": "staged/{}",
    "unpacked": "unpacked/{}",
    "sweeps": "sweeps/{}",
    "plans": "plans/{}",
    "winners": "winners/{}.json",
    "timings": "timings/{}.json",
    "demo": "demo-{}",
}
"""The path pattern for each kind of entry in the cache folder. Every entry can be made again."""


def cache_dir() -> Path:
    """Return the folder for journals, logs of failed trials, staged datasets and decoded images."""
    import platformdirs

    return Path(os.environ.get("YOLOTUNE_CACHE") or platformdirs.user_cache_dir("yolotune")).absolute()


def place(kind: str, name: str = "") -> Path:
    """Return where the entry of that kind and name lies. Without a name, return the folder that holds them all."""
    return cache_dir() / KINDS[kind].format(name)


def data_dir() -> Path:
    """Return the folder for the user's files, which cannot be made again."""
    import platformdirs

    return Path(platformdirs.user_data_dir("yolotune"))


def image_cache_bound() -> int:
    """Return the most bytes that all caches of decoded images may take together."""
    given = os.environ.get(IMAGE_CACHE_SIZE)
    return parse_size(given, IMAGE_CACHE_SIZE) if given else IMAGE_CACHE_BOUND

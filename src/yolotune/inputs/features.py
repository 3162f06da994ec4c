"""Detects how the installed Ultralytics release differs from others, by reading its source without importing it."""

import functools
import re

from yolotune.inputs.installed import default_args, package_dir


@functools.cache
def _source(file: str) -> str:
    return (package_dir() / file).read_text(encoding="utf-8")


@functools.cache
def image_suffixes() -> frozenset[str]:
    listed = re.search(r"^IMG_FORMATS\b[^=]*=([^})]*)", _source("data/utils.py"), re.MULTILINE)
    return frozenset(re.findall(r"""["'](\w+)["']""", listed[1]) if listed else ("bmp", "jpeg", "jpg", "png"))


@functools.cache
def image_formats() -> frozenset[str]:
    """Return Pillow's names of the formats that pass Ultralytics' check. Some releases list .jp2 and then reject it."""
    return image_suffixes() | ({"jpeg2000"} if '"jpeg2000"' in _source("data/utils.py") else set())


def has_channels_last() -> bool:
    return "channels_last" in default_args()


def musgd_needs_the_usual_layout() -> bool:
    """Return whether MuSGD calls `view` on its momentum, which has the weights' layout."""
    return (package_dir() / "optim/muon.py").exists() and "u.view(len(u)" in _source("optim/muon.py")


def hides_gpus() -> bool:
    """Return whether `device=0` replaces CUDA_VISIBLE_DEVICES, which under Slurm can pick another job's GPU."""
    return "def parse_device(" not in _source("utils/torch_utils.py")


def starts_workers_at_once() -> bool:
    """Return whether a loader starts its workers when it is built, and not when it is first used."""
    return "self.iterator = super().__iter__()" in _source("data/build.py")


def turns_phone_photos_upright() -> bool:
    """Return whether AVIF and HEIC images are read through Pillow, and rotated as their EXIF data says."""
    return "exif_transpose" in _source("utils/patches.py")


def restores_transforms() -> bool:
    """Return whether `augmentations=` takes serialised transforms, and not only transform objects."""
    return "from_dict" in _source("data/augment.py")


def translates(key: str) -> bool:
    """Return whether Ultralytics still accepts a key that is no longer in its defaults."""
    return key == "save_dir" or f'"{key}"' in _source("cfg/__init__.py")


def names() -> tuple[str, ...]:
    """Return the names of the installed features that the search needs to know, for `Software.features`."""
    present = {
        "bf16": bool(re.search(r"^amp:.*bf16", _source("cfg/default.yaml"), re.MULTILINE)),
        "channels_last": has_channels_last(),
        "channels_last_on_request": has_channels_last() and default_args()["channels_last"] is False,
        "hides_gpus": hides_gpus(),
        "musgd": "MuSGD" in _source("engine/trainer.py"),
        "reads_by_a_method": "self.imread(" in _source("data/dataset.py"),
        "separate_pixels": bool(
            re.search(
                r"^class RandomPerspective\b(?:(?!^class ).)*def apply_image", _source("data/augment.py"), re.M | re.S
            )
        ),
        "shares_ram_cache": "is_shared()" in _source("data/base.py"),
    }
    return tuple(name for name, there in present.items() if there)

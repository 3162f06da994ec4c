"""What can be learned of the installed Ultralytics without importing it, which costs seconds and rewrites settings."""

import functools
import importlib.util
import json
import os
import re
import sys
from pathlib import Path
from typing import Any

from yolotune.domain.errors import YolotuneError
from yolotune.inputs.yaml_file import read_mapping


@functools.cache
def package_dir() -> Path:
    spec = importlib.util.find_spec("ultralytics")
    if spec is None or spec.origin is None:
        raise YolotuneError("Ultralytics is not installed.", f"{sys.executable} -m pip install ultralytics")
    return Path(spec.origin).parent


@functools.cache
def default_args() -> dict[str, Any]:
    return read_mapping(package_dir() / "cfg" / "default.yaml")


@functools.cache
def _source(file: str) -> str:
    return (package_dir() / file).read_text(encoding="utf-8")


@functools.cache
def image_suffixes() -> frozenset[str]:
    listed = re.search(r"^IMG_FORMATS\b[^=]*=([^})]*)", _source("data/utils.py"), re.MULTILINE)
    return frozenset(re.findall(r"""["'](\w+)["']""", listed[1]) if listed else ("bmp", "jpeg", "jpg", "png"))


def turns_phone_photos_upright() -> bool:
    """Whether AVIF and HEIC images are read through Pillow, and turned as their EXIF says."""
    return "exif_transpose" in _source("utils/patches.py")


def restores_transforms() -> bool:
    """Whether `augmentations=` takes transforms in their stored form, and not only as objects."""
    return "from_dict" in _source("data/augment.py")


def translates(key: str) -> bool:
    """Whether a key that has gone from the defaults is still accepted."""
    return key == "save_dir" or f'"{key}"' in _source("cfg/__init__.py")


def features() -> tuple[str, ...]:
    """How this release differs from others."""
    lines = _source("cfg/default.yaml").splitlines()
    present = {
        "bf16": any(line.startswith("amp:") and "bf16" in line for line in lines),
        "channels_last": "channels_last" in default_args(),
        "hides_gpus": "def parse_device(" not in _source("utils/torch_utils.py"),
    }
    return tuple(name for name, there in present.items() if there)


def bundled(kind: str) -> dict[str, Path]:
    """The `models` or `datasets` files that Ultralytics finds by name."""
    return {path.name: path for path in (package_dir() / "cfg" / kind).rglob("*.yaml")}


def find_bundled(kind: str, name: str) -> Path | None:
    """Ultralytics finds its own files by any tail of their path, from `coco8.yaml` up to `ultralytics/cfg/...`."""
    tail = Path(name).parts
    file = bundled(kind).get(Path(name).name)
    depth = len(file.relative_to(package_dir().parent).parts) if file else 0
    return file if file and len(tail) <= depth and file.parts[-len(tail) :] == tail else None


def _config_dir() -> Path:
    if named := os.environ.get("YOLO_CONFIG_DIR"):
        return Path(named).expanduser()
    bases = {"win32": "AppData/Roaming", "darwin": "Library/Application Support"}
    if sys.platform in bases:
        return Path.home() / bases[sys.platform]
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")


def folders() -> dict[str, str]:
    """The user's `datasets_dir` and `weights_dir`, or those that Ultralytics would choose on its first run."""
    repository = next((parent for parent in package_dir().parents if (parent / ".git").exists()), None)
    found = {
        "datasets_dir": (repository.parent if repository else Path()) / "datasets",
        "weights_dir": (repository or Path()) / "weights",
    }
    try:
        saved = json.loads((_config_dir() / "Ultralytics" / "settings.json").read_text(encoding="utf-8"))
        found |= {name: Path(saved[name]) for name in found if name in saved}
    except (OSError, ValueError, TypeError):
        pass
    return {name: str(path.absolute()) for name, path in found.items()}

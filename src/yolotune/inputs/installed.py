"""Finds the installed Ultralytics' files and settings without an import, which takes seconds and rewrites settings."""

import functools
import importlib.util
import json
import os
import sys
from collections.abc import Mapping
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


def is_outside_site_packages() -> bool:
    """Return whether Ultralytics is in a user's folder, as in most research repositories, and not in site-packages."""
    return not package_dir().parent.name.endswith("-packages")


def child_environment(environ: Mapping[str, str]) -> dict[str, str]:
    """Return an environment in which a new Python process, started in any folder, imports this Ultralytics."""
    listed = [os.path.abspath(path) for path in environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    paths = [
        *[str(package_dir().parent)] * (is_outside_site_packages() and str(package_dir().parent) not in listed),
        *listed,
    ]
    return {**environ, "PYTHONPATH": os.pathsep.join(paths)} if paths else dict(environ)


def bundled(kind: str) -> dict[str, Path]:
    """Return the `models` or `datasets` YAML files that ship with Ultralytics, by file name."""
    return {path.name: path for path in (package_dir() / "cfg" / kind).rglob("*.yaml")}


def find_bundled(kind: str, name: str) -> Path | None:
    """Find a bundled file as Ultralytics does: by any tail of its path, from `coco8.yaml` to `ultralytics/cfg/...`."""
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
    """Return the user's `datasets_dir` and `weights_dir`, or those that Ultralytics would choose on its first run."""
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

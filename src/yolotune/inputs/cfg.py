"""Reads a file of Ultralytics arguments: one written by hand, or the `args.yaml` of a run of any 8.x release."""

import difflib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from yolotune.inputs import features, installed
from yolotune.inputs.checks import REMOVED_KEYS, check_args
from yolotune.inputs.yaml_file import read_mapping

# Dropped from a run's args.yaml: with these, the new run would overwrite the recorded one.
_RUN_SPECIFIC_KEYS = ("save_dir", "exist_ok", "resume", "cfg")
_COMPLETE = 50  # a file with more keys than this is taken to list every argument of its release


def _is_removed(key: Any, value: Any, complete: bool) -> bool:
    known = installed.default_args()
    if key == "augmentations":  # some releases record only the transforms' printed form
        return not (value and features.translates(key)) or any(isinstance(item, str) for item in value)
    if key in known or key in {"save_dir", "channels_last"}:
        return False
    if key == "end2end":  # it changes which head is trained, and later releases still honour it
        return value is None or not features.translates(key)
    misspelt = difflib.get_close_matches(
        str(key), list(known), 1, 0.85 if complete else 0.75
    )  # stricter for a complete file, whose keys Ultralytics wrote
    return key in REMOVED_KEYS or (not misspelt and (complete or not value))


def _as_installed(key: str, value: Any) -> Any:
    """Convert a value to the installed release's form. `multi_scale` was a switch for ±50%, and is now a fraction."""
    default = installed.default_args().get(key)
    if key == "multi_scale" and isinstance(value, int | float) and isinstance(value, bool) != isinstance(default, bool):
        return bool(value) if isinstance(default, bool) else 0.5 * value
    return value


def usable_args(data: dict[Any, Any], path: Path, say: Callable[[str], None]) -> dict[str, Any]:
    """Return a file's arguments, checked, without those that the installed Ultralytics cannot use."""
    of_a_run = path.name == "args.yaml" or ("save_dir" in data and len(data) > _COMPLETE)
    if not isinstance(data.get("augmentations") or [], list):
        data = data | {"augmentations": [data["augmentations"]]}
    removed = [key for key, value in data.items() if _is_removed(key, value, of_a_run or len(data) > _COMPLETE)]
    if lost := [str(key) for key in removed if data[key] or key not in {*REMOVED_KEYS, "augmentations"}]:
        say(f"Left out of {path}, as the installed Ultralytics cannot use them: {', '.join(lost)}.")
    dropped = {"mode", *removed, *_RUN_SPECIFIC_KEYS * of_a_run}
    usable = {key: _as_installed(key, value) for key, value in data.items() if key not in dropped}
    # For an argument that needs a value, an empty one means "not set".
    needed = {"model", "data", "device", "task"} | {k for k, v in installed.default_args().items() if v is not None}
    return check_args(
        {k: v for k, v in usable.items() if v not in (None, "") or k not in needed - {"auto_augment"}}, f"In {path}, "
    )


def read_cfg(path: Path, say: Callable[[str], None] = lambda message: None) -> dict[str, Any]:
    return {key: value for key, value in usable_args(read_mapping(path), path, say).items() if key != "cfg"}

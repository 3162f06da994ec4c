"""Checks the keys and values of Ultralytics arguments, and names the fix for a wrong one."""

import ast
import difflib
import math
import os
from collections.abc import Mapping
from typing import Any

from yolotune.domain.errors import InputError
from yolotune.domain.job import TASKS
from yolotune.inputs import features, installed

# Keys of earlier 8.x releases.
REMOVED_KEYS = {
    "boxes", "crop_fraction", "end2end", "fl_gamma", "half", "hide_conf", "hide_labels", "hydra", "image_weights",
    "int8", "keras", "label_smoothing", "line_thickness", "min_memory", "save_hybrid", "session", "v5loader",
}  # fmt: skip
_CORRECTIONS = {
    "use_dali": "Ultralytics has no DALI loader. Drop it; `yolotune stage` cuts decoding time instead.",
    "batch_adaptive": "There is no such option. Drop it, and let the sweep choose the batch.",
    "accimage": "Ultralytics does not use accimage. Drop it.",
    "pin_memory": "Pinned memory is already on for CUDA. Drop it.",
    "accumulate": "Gradients already accumulate up to `nbs`. Drop it.",
    "gradient_accumulation": "Gradients already accumulate up to `nbs`. Drop it.",
    "num_workers": "Write workers=N.",
    "batch_size": "Write batch=N.",
}


def correction(key: str) -> str | None:
    """Return the fix for an argument that blogs recommend but that does not exist, or None for any other key."""
    if key == "--amp":
        return "`yolo` has no --amp flag, and AMP is already on for CUDA. Drop it, or write amp=True."
    return _CORRECTIONS.get(key.lstrip("-").replace("-", "_"))


def parse_value(text: str) -> Any:
    words = {"none": None, "true": True, "false": False}
    if text.lower() in words:
        return words[text.lower()]
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return text


def unquoted(key: str, value: Any) -> Any:
    """Return a number or a switch that is written as text as what it means. YAML also reads 1e-3 as text."""
    default = installed.default_args().get(key)
    if not (isinstance(value, str) and (isinstance(default, int | float) or key in {"time", "channels_last"})):
        return value
    parsed = parse_value(value.strip())
    return parsed if isinstance(parsed, int | float | list) else value


def _plain(value: Any) -> Any:
    """Convert paths, ranges and NumPy values to plain Python values. Leave any other object as it is."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, list | tuple | range):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    return value.tolist() if type(value).__module__ == "numpy" and hasattr(value, "tolist") else value


def _expected(key: str, value: Any) -> str | None:
    """Describe the values that the key takes if this value is invalid. Otherwise return None."""
    number = isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)
    whole = number and value == int(value)
    word = str(value).lower()
    rules = {
        "batch": (number and (value == -1 or 0 < value < 1 or (whole and value > 0)), "a count, -1 or a fraction"),
        "workers": (whole and value >= 0, "a whole number"),
        "close_mosaic": (whole and value >= 0, "a whole number"),
        "epochs": (whole and value > 0, "a whole number above 0"),
        "nbs": (whole and value > 0, "a whole number above 0"),
        "imgsz": (whole and value > 0, "a whole number above 0"),
        "cache": (word in {"true", "false", "none", "ram", "disk"}, "ram, disk or False"),
        "amp": (word in {"true", "false", "fp16", "bf16", "fp32"}, "True, False or bf16"),
        "time": (value is None or (number and value >= 0), "a number of hours"),
        "channels_last": (isinstance(value, bool | None), "True or False"),
        "task": (value in TASKS, " or ".join(TASKS)),
        "split": (value in ("train", "val", "test"), "val, test or train"),
        "fraction": ((number and value > 0 and (value <= 1 or whole)) or isinstance(value, list), "a share up to 1"),
    }
    if key in rules:
        return None if rules[key][0] else rules[key][1]
    if isinstance(value, float) and not math.isfinite(value):
        return "a finite number"
    default = installed.default_args().get(key)
    if isinstance(default, bool):
        return (
            None
            if isinstance(value, bool) or key in {"pretrained", "compile", "resume", "multi_scale"}
            else "True or False"
        )
    if isinstance(default, int | float) and not (number or isinstance(value, list | bool)):
        return "a number"
    return None


def _still_accepted(key: Any) -> bool:
    return key in {*REMOVED_KEYS, "save_dir", "augmentations"} and features.translates(key)


def check_args(args: Mapping[Any, Any], source: str = "") -> dict[str, Any]:
    known = installed.default_args()
    checked = {}
    for key, value in args.items():
        if key not in known and key != "channels_last" and not _still_accepted(key):
            close = difflib.get_close_matches(str(key), list(known), 1)
            fix = correction(str(key)) or (
                f"Did you mean {close[0]}?" if close else "Drop it; `yolo cfg` lists the keys."
            )
            raise InputError(f"{source}{key!r} is not an argument of the installed Ultralytics.", fix)
        value = _plain(value)
        if key == "device" and not isinstance(value, int | str | list | None):
            value = str(value)  # a torch.device
        value = unquoted(key, value)
        if key == "imgsz" and isinstance(value, list) and all(isinstance(side, int) for side in value):
            value = max(value, default=0)
        if expected := _expected(key, value):
            raise InputError(f"{source}{key}={value!r} is not valid.", f"Give {key} as {expected}.")
        checked[key] = int(value) if type(known.get(key)) is int and isinstance(value, float) and value >= 1 else value
    return checked

"""Turns options, `key=value` words and `cfg=` files into a Job."""

import ast
import difflib
import math
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from yolotune.domain.errors import InputError
from yolotune.domain.job import DEFAULTS, TASKS, Job
from yolotune.inputs import installed, models
from yolotune.inputs.yaml_file import read_mapping

# Keys that some releases have dropped and still accept, so that an older run's args.yaml keeps working.
_RETIRED = {
    "boxes", "crop_fraction", "end2end", "half", "hide_conf", "hide_labels", "int8", "keras", "label_smoothing",
    "line_thickness", "save_hybrid",
}  # fmt: skip
_OF_AN_EARLIER_RUN = ("save_dir", "mode", "cfg", "resume")
_FOLKLORE = {
    "use_dali": "Ultralytics has no DALI loader. Drop it; `yolotune stage` cuts decoding time instead.",
    "batch_adaptive": "There is no such option. Drop it, and let the sweep choose the batch.",
    "accimage": "Ultralytics does not use accimage. Drop it.",
    "pin_memory": "Pinned memory is already on for CUDA. Drop it.",
    "accumulate": "Gradients already accumulate up to `nbs`. Drop it.",
    "gradient_accumulation": "Gradients already accumulate up to `nbs`. Drop it.",
    "num_workers": "Write workers=N.",
    "batch_size": "Write batch=N.",
}


def folklore(key: str) -> str | None:
    """The correction for an argument that blogs recommend and that does not exist."""
    if key == "--amp":
        return "`yolo` has no --amp flag, and AMP is already on for CUDA. Drop it, or write amp=True."
    return _FOLKLORE.get(key.lstrip("-").replace("-", "_"))


def _value(text: str) -> Any:
    words = {"none": None, "true": True, "false": False}
    if text.lower() in words:
        return words[text.lower()]
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return text


def parse_pairs(words: Iterable[str]) -> dict[str, Any]:
    pairs = {}
    for word in words:
        key, equals, text = word.partition("=")
        key = key.strip()
        if not equals and (isinstance(installed.default_args().get(key), bool) or folklore(key)):
            text = "true"  # `yolo train resume` means resume=True
        elif not (key and equals and (text.strip() or key == "device")):
            raise InputError(f"{word!r} is not a key=value argument.", "Write it like epochs=50.")
        pairs[key] = text if key in {"name", "project", "data", "model", "cfg"} else _value(text.strip())
    return pairs


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    return value if isinstance(value, int | float | str | None) else str(value)


def _expected(key: str, value: Any) -> str | None:
    """What the value should have been, when it cannot be right."""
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
        "task": (value in TASKS, " or ".join(TASKS)),
        "split": (value in ("train", "val", "test"), "val, test or train"),
        "fraction": ((number and value > 0 and (value <= 1 or whole)) or isinstance(value, list), "a share up to 1"),
    }
    if key in rules:
        return None if rules[key][0] else rules[key][1]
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


def check_args(args: Mapping[Any, Any], source: str = "") -> dict[str, Any]:
    known = installed.default_args()
    checked = {}
    for key, value in args.items():
        if key not in known and key not in {*_RETIRED, "save_dir", "augmentations"}:
            close = difflib.get_close_matches(str(key), list(known), 1)
            fix = folklore(str(key)) or (
                f"Did you mean {close[0]}?" if close else "Drop it; `yolo cfg` lists the keys."
            )
            raise InputError(f"{source}{key!r} is not an argument of the installed Ultralytics.", fix)
        value = _plain(value)
        if isinstance(value, str) and isinstance(known.get(key), float):
            value = _value(value)  # YAML reads 1e-3 as text
        if key == "imgsz" and isinstance(value, list) and all(isinstance(side, int) for side in value):
            value = max(value, default=0)
        if expected := _expected(key, value):
            raise InputError(f"{source}{key}={value!r} is not valid.", f"Give {key} as {expected}.")
        checked[key] = int(value) if type(known.get(key)) is int and isinstance(value, float) and value >= 1 else value
    return checked


def read_cfg(path: Path) -> dict[str, Any]:
    """A `cfg=` file's own choices. An earlier run's args.yaml lists every default too, and where that run lived."""
    defaults = installed.default_args()
    chosen = {
        key: value
        for key, value in read_mapping(path).items()
        if key not in _OF_AN_EARLIER_RUN and value != defaults.get(key) and (value or key in defaults)
    }
    return check_args(chosen, f"In {path}, ")


def parse_device(device: Any) -> str | None:
    """`cpu`, `mps`, or CUDA indices, among which -1 asks for the freest GPU."""
    text = re.sub(r"cuda:|[\s()\[\]']", "", str(device).lower()).strip(",")
    text = {"cuda": "0", "mps:0": "mps", "none": ""}.get(text, text)
    if text in {"", "cpu", "mps"}:
        return text or None
    parts = text.split(",")
    named = [part for part in parts if part != "-1"]
    if not all(re.fullmatch(r"[0-9]{1,3}", part) for part in named) or len(set(named)) < len(named):
        raise InputError(f"{device!r} is not a device.", "Use cpu, mps, a GPU index such as 0, or several such as 0,1.")
    return ",".join(str(int(part)) for part in parts)


def build_job(data: str | Path | None, args: Mapping[str, Any], trainer: str | None = None) -> Job:
    given = dict(args)
    merged = read_cfg(Path(str(cfg)).expanduser()) if (cfg := given.pop("cfg", None)) else {}
    merged |= check_args(given)
    if merged.pop("resume", False):
        raise InputError("A resumed run cannot be tuned.", "Drop resume; `yolotune train FILE resume=True` takes it.")
    merged.pop("mode", None)
    named_data, task = merged.pop("data", None), merged.pop("task", None)
    data = str(data or named_data or "") or None
    if task is None and data and _is_classification_folder(Path(data).expanduser()) and "model" not in merged:
        task = "classify"
    model = models.resolve_model(str(merged.pop("model", None) or models.default_model(task or "detect")))
    if isinstance(weights := merged.get("pretrained"), str):
        merged["pretrained"] = models.resolve_model(weights)
    task = models.guess_task(model) or task
    if task is None:
        task = "classify" if data and _is_classification_folder(Path(data).expanduser()) else "detect"
    return Job(
        model=model,
        data=data,
        task=task,
        imgsz=32 * math.ceil(merged.pop("imgsz", DEFAULTS["imgsz"]) / 32),
        epochs=merged.pop("epochs", DEFAULTS["epochs"]),
        device=parse_device(merged.pop("device", None)),
        args=merged,
        trainer=trainer,
    )


def _is_classification_folder(path: Path) -> bool:
    described = any(path.glob("*.yaml")) or any(path.glob("*.yml"))
    return (path / "train").is_dir() and not (path / "train" / "images").is_dir() and not described

"""Finds a model's files, and works out its task and rough size without loading it."""

import difflib
import os
import re
from pathlib import Path
from typing import Any

from yolotune.domain.errors import InputError
from yolotune.inputs import installed
from yolotune.inputs.yaml_file import read_mapping

_SUFFIXES = {"classify": "cls", "semantic": "sem", "segment": "seg", "pose": "pose", "obb": "obb", "depth": "depth"}
# Semantic's head is called SemanticSegment, so it comes before segment.
_TASK_WORDS = {word: task for task, suffix in _SUFFIXES.items() for word in (task, suffix)}
# Millions of parameters by scale letter (YOLO11's for n, s, m, l and x). Used when a model's file does not state them.
_SCALES = {"n": 2.6, "t": 2.1, "s": 9.5, "m": 20.1, "b": 20.5, "l": 25.4, "c": 25.6, "x": 57.0, "e": 58.2}


def default_model(task: str) -> str:
    family = "yolo26n" if "yolo26.yaml" in installed.bundled("models") else "yolo11n"
    return f"{family}-{_SUFFIXES[task]}.pt" if task in _SUFFIXES else f"{family}.pt"


def _unscaled(name: str) -> str:
    return re.sub(r"(\d+)[nslmx](?=[-_.])", r"\1", name)


def _architecture_name(model: str) -> Path:
    """Return the name of the model's YAML file. Published weights may add a training suffix, such as `-oiv7`."""
    path = Path(model)
    if path.suffix.lower() != ".pt":
        return path.with_name(re.sub(r"^(yolov[35].*)u\.yaml$", r"\1.yaml", path.name))
    stem = re.sub(r"-(oiv7|grayscale|distill|ade20k|objv1(-150)?|pf)\b", "", path.stem)
    return path.with_name(re.sub(r"^(yolov[35].*)u$", r"\1", stem) + ".yaml")


def architecture(model: str) -> Path | None:
    """Find a model's YAML file as Ultralytics does: `yolo11s.yaml` is `yolo11.yaml` at scale s."""
    path = _architecture_name(model)
    name = re.sub(r"^(yolov[58][nsmlx])6", r"\1-p6", path.name)
    candidates = [str(path.with_name(each)) for each in (name, _unscaled(name))]
    own = (Path(candidate) for candidate in candidates if os.path.isfile(candidate))
    bundled = (installed.find_bundled("models", candidate) for candidate in candidates)
    return next(own, None) or next(filter(None, bundled), None)


def stored_weights(model: str) -> Path | None:
    """Find weights in the current folder or in `weights_dir`. Ultralytics reads `yolov5n.pt` as `yolov5nu.pt`."""
    names = (re.sub(r"^([^u]*yolov(5[nsmlx]6?|3(-tiny|-spp)?))\.pt$", r"\1u.pt", model), model)
    places = (Path(folder, name) for name in names for folder in ("", installed.folders()["weights_dir"]))
    if "://" in model:
        places = (Path(folder, Path(model).name) for folder in (installed.folders()["weights_dir"], ""))
    return next((place.absolute() for place in places if os.path.isfile(place)), None)


def loadable_offline(model: str) -> str:
    """Return what a trial can load without a download: the weights if they are here, or else their architecture."""
    if not model.lower().endswith(".pt"):
        return model
    return str(stored_weights(model) or _architecture_name(model).name)


def resolve_model(model: str) -> str:
    """Return an absolute path for a user's model file. A name that Ultralytics finds from any folder stays a name."""
    if "://" in model:
        return model
    path = Path(model).expanduser()
    if not path.name:
        raise InputError("The model's name is empty.", "Name one, such as yolo11n.pt.")
    if not path.suffix:
        path = path.with_name(path.name + ".pt")
    if path.suffix.lower() == ".pt":
        if stored := stored_weights(str(path)):
            return str(stored if stored.parent == path.absolute().parent else path)
        if (found := architecture(path.name)) and installed.package_dir() in found.parents:  # it can be downloaded
            return str(path if path.name == str(path) else path.absolute())
    elif path.suffix.lower() in {".yaml", ".yml"} and (found := architecture(str(path))):
        return str(path.absolute() if found.absolute().parent == path.absolute().parent else path)
    names = [re.sub(r"^(yolov?\d+)(?=[-.])", r"\1n", name) for name in installed.bundled("models")]
    close = difflib.get_close_matches(path.stem + ".yaml", names, 1)
    raise InputError(
        f"The model {model} is neither a .pt or .yaml file at {path.absolute()} nor one that Ultralytics knows.",
        f"Give its path, or a name such as {Path(close[0]).stem if close else 'yolo11n'}.pt.",
    )


def guess_task(model: str) -> str | None:
    """Return the task from the model's YAML file or name, or None if only loading the weights would tell."""
    if Path(model).is_absolute() and not model.lower().endswith(".pt") and (file := architecture(model)):
        head = read_mapping(file).get("head")
        if not (isinstance(head, list) and head and isinstance(head[-1], list) and len(head[-1]) > 2):
            raise InputError(f"{file} is not a model file: it has no `head` list.", "Check the --model path.")
        return next((task for word, task in _TASK_WORDS.items() if word in str(head[-1][2]).lower()), "detect")
    words = re.split(r"[-_.]", Path(model).name.lower())
    named = next((task for word, task in _TASK_WORDS.items() if word in words), None)
    return named or (None if Path(model).is_absolute() else "detect")


def is_plain(model: str) -> bool:
    """Return whether the model's name tells all that is needed before the dataset is read.

    That is not so for a user's file, or for a model that takes text prompts.
    """
    return not (os.path.isabs(model) or re.search("world|yoloe", model))


def name_of(model: Any) -> str:
    """Return the name or path of a model that is given as a name, a path or a `YOLO` object."""
    return os.fspath(model) if isinstance(model, str | os.PathLike) else str(model.overrides["model"])


def estimate_parameters(model: str) -> int:
    path = Path(model)
    if path.suffix == ".pt" and path.is_file():
        return max(100_000, path.stat().st_size // 2)  # finished checkpoints hold fp16 weights and little else
    scale = re.search(r"(?:yolo(?:e-)?v?\d+|rtdetr-)([a-z])", path.name)
    file = architecture(model)
    if scale and file:  # the bundled files state each scale's size in a comment
        text = file.read_text(encoding="utf-8", errors="replace")
        if stated := re.search(rf"^\s+{scale[1]}: .*?([\d,]{{7,}}) parameters", text, re.MULTILINE):
            return int(stated[1].replace(",", ""))
    return int(1e6 * _SCALES.get(scale[1] if scale else "l" if "rtdetr" in path.name else "n", 2.6))

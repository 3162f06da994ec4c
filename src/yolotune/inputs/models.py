"""A model's task and rough size, from its name or its YAML file."""

import difflib
import re
from pathlib import Path

from yolotune.domain.errors import InputError
from yolotune.inputs import installed
from yolotune.inputs.yaml_file import read_mapping

_TASK_WORDS = {"cls": "classify", "classify": "classify", "seg": "segment", "segment": "segment", "pose": "pose"}
_TASK_WORDS["obb"] = "obb"
# Millions of parameters of YOLO11's scales, which stand in when a model's file does not state its own.
_SCALES = {"n": 2.6, "t": 2.1, "s": 9.5, "m": 20.1, "b": 20.5, "l": 25.4, "c": 25.6, "x": 57.0, "e": 58.2}


def default_model(task: str) -> str:
    family = "yolo26n" if "yolo26.yaml" in installed.bundled("models") else "yolo11n"
    return family + {"classify": "-cls", "segment": "-seg", "pose": "-pose", "obb": "-obb"}.get(task, "") + ".pt"


def _unscaled(name: str) -> str:
    return re.sub(r"(\d+)[nslmx](?=[-_.])", r"\1", name)


def _architecture(model: str) -> Path | None:
    """The YAML file behind a name, found as Ultralytics finds it: `yolo11s.yaml` is `yolo11.yaml` at scale s."""
    path = Path(re.sub(r"(u|-oiv7)?\.pt$", ".yaml", model))
    name = re.sub(r"^(yolov[58][nsmlx])6", r"\1-p6", path.name)
    for candidate in (path, path.with_name(_unscaled(name))):
        if candidate.is_file():
            return candidate
    bundled = installed.bundled("models") if path.name == str(path) else {}
    return bundled.get(name) or bundled.get(_unscaled(name))


def resolve_model(model: str) -> str:
    """An absolute path for a file of the user's; a known name stays a name."""
    path = Path(model).expanduser()
    if not path.name:
        raise InputError("The model's name is empty.", "Name one, such as yolo11n.pt.")
    if not path.suffix:
        path = path.with_name(path.name + ".pt")
    if path.suffix in {".pt", ".yaml", ".yml"}:
        if path.is_file():
            return str(path.absolute())
        found = _architecture(str(path))
        if found and installed.package_dir() not in found.parents and path.suffix != ".pt":
            return str(path.absolute())
        if (found and path.name == str(path)) or (Path(installed.folders()["weights_dir"]) / path).is_file():
            return str(path)
    names = [re.sub(r"^(yolov?\d+)(?=[-.])", r"\1n", name) for name in installed.bundled("models")]
    close = difflib.get_close_matches(path.stem + ".yaml", names, 1)
    raise InputError(
        f"The model {model} is neither a .pt or .yaml file at {path.absolute()} nor one that Ultralytics knows.",
        f"Give its path, or a name such as {Path(close[0]).stem if close else 'yolo11n'}.pt.",
    )


def guess_task(model: str) -> str | None:
    """None when only loading the weights would tell."""
    if Path(model).is_absolute() and not model.endswith(".pt") and (file := _architecture(model)):
        head = read_mapping(file).get("head")
        if not (isinstance(head, list) and head and isinstance(head[-1], list) and len(head[-1]) > 2):
            raise InputError(f"{file} is not a model file: it has no `head` list.", "Check the --model path.")
        return next((task for word, task in _TASK_WORDS.items() if word in str(head[-1][2]).lower()), "detect")
    words = re.split(r"[-_.]", Path(model).name.lower())
    named = next((task for word, task in _TASK_WORDS.items() if word in words), None)
    return named or (None if Path(model).is_absolute() else "detect")


def estimate_parameters(model: str) -> int:
    path = Path(model)
    if path.suffix == ".pt" and path.is_file():
        return max(100_000, path.stat().st_size // 2)  # finished checkpoints hold fp16 weights and little else
    scale = re.search(r"(?:yolo(?:e-)?v?\d+|rtdetr-)([a-z])", path.name)
    file = _architecture(model)
    if scale and file:  # the bundled files state each scale's size in a comment
        text = file.read_text(encoding="utf-8", errors="replace")
        if stated := re.search(rf"^\s+{scale[1]}: .*?([\d,]{{7,}}) parameters", text, re.MULTILINE):
            return int(stated[1].replace(",", ""))
    return int(1e6 * _SCALES.get(scale[1] if scale else "l" if "rtdetr" in path.name else "n", 2.6))

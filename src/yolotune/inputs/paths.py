"""Finds the files that Ultralytics arguments name, and lists which arguments are paths."""

import contextlib
import os
from pathlib import Path
from typing import Any

from yolotune.domain.errors import InputError
from yolotune.domain.job import Job
from yolotune.inputs import installed, models

# A test fails if Ultralytics has a text argument that this module does not know.
WEIGHTS = ("model", "pretrained", "distill_model")
OUTPUTS = ("project", "name", "save_dir")
NOT_PATHS = (
    "amp", "augmentations", "auto_augment", "cache", "channels_last", "classes", "compile", "conf", "copy_paste_mode",
    "device", "embed", "end2end", "format", "freeze", "line_width", "mode", "nms", "opset", "optimizer",
    "quantize", "split", "task", "time", "workspace",
)  # fmt: skip


def find_data_file(data: str) -> Path:
    path = Path(data).expanduser()
    if os.path.isdir(path):
        patterns = ("*.yaml", "*.yml")
        found = next((f for p in patterns if (f := sorted(path.glob(p)) or sorted(path.rglob(p)))), [])
        chosen = found if len(found) == 1 else [f for f in found if f.stem == path.resolve().stem]
        if len(chosen) != 1:
            held = ", ".join(f.name for f in found[:5]) or "no YAML file"
            raise InputError(f"{path} holds {held}.", "Name the data.yaml itself; for class folders, use a -cls model.")
        return chosen[0].absolute()
    for name in (str(path), f"{path}.yaml", f"{path}.yml"):
        if file := Path(name) if os.path.isfile(name) else installed.find_bundled("datasets", name):
            if file.suffix.lower() not in {".yaml", ".yml"}:
                raise InputError(
                    f"{file} is not a .yaml file.", "Name a data.yaml, an archive that holds one, or an .ndjson file."
                )
            return file.absolute()
    raise InputError(
        f"There is no dataset at {path.absolute()}.",
        "Give the path of a data.yaml. `yolotune sweep --demo` needs none.",
    )


def weights_of(job: Job) -> dict[str, str]:
    named = {} if job.script else job.args | {"model": job.model}
    return {key: named[key] for key in WEIGHTS if isinstance(named.get(key), str) and named[key]}


def missing_weights(job: Job) -> dict[str, str]:
    published = {key: name for key, name in weights_of(job).items() if name.lower().endswith(".pt")}
    return {key: name for key, name in published.items() if models.loadable_offline(name).endswith(".yaml")}


def with_weights_found(args: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments with each weights file named so that it is found from any folder."""
    return args | {
        key: models.resolve_model(args[key]) for key in WEIGHTS if isinstance(args.get(key), str) and args[key]
    }


def for_another_folder(args: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments without output paths, and with absolute input paths.

    An unknown key, such as a fork's, counts as an input path if its value names something that exists.
    """
    return {
        key: os.path.abspath(value)
        if key not in NOT_PATHS and isinstance(value, str) and os.path.exists(value)
        else value
        for key, value in args.items()
        if key not in OUTPUTS
    }


def canonical(key: str, value: Any) -> Any:
    """Return one standard spelling of a weights or dataset path, so that two values can be compared."""
    if not (key in (*WEIGHTS, "data") and isinstance(value, str) and value and "://" not in value):
        return value
    path = Path(value).expanduser()
    with contextlib.suppress(InputError, OSError):
        if key != "data":
            path = Path(models.resolve_model(value))
        elif not path.is_dir() or any(path.glob("*.y*ml")):
            path = find_data_file(value)
    if key == "data" and path.is_file():  # a linked data.yaml finds its images from where the link is
        return os.path.join(os.path.realpath(path.parent), path.name)
    return os.path.realpath(path) if path.is_absolute() or os.path.exists(path) else str(path)

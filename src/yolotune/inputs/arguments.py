"""Turns options, `key=value` words and `cfg=` files into a Job."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from yolotune.domain.errors import InputError
from yolotune.domain.job import DEFAULTS, Job, trained_size
from yolotune.domain.placement import parse_device
from yolotune.inputs import installed, models, paths
from yolotune.inputs.cfg import read_cfg
from yolotune.inputs.checks import check_args, correction, parse_value


def parse_pairs(words: Iterable[str]) -> dict[str, Any]:
    pairs = {}
    for word in words:
        key, equals, text = word.partition("=")
        key = key.strip()
        if not equals and (isinstance(installed.default_args().get(key), bool) or correction(key)):
            text = "true"  # `yolo train resume` means resume=True
        elif not (key and equals and (text.strip() or key == "device")):
            raise InputError(f"{word!r} is not a key=value argument.", "Write it like epochs=50.")
        pairs[key] = text if key in {*paths.OUTPUTS, "data", "model", "cfg"} else parse_value(text.strip())
    return pairs


def job_of(args: Mapping[str, Any], trainer: str | None = None) -> Job:
    """Return the job that these arguments describe. They must have been checked already."""
    rest = {key: value for key, value in args.items() if key not in {"mode", "resume"}}
    data, task = str(rest.pop("data", None) or "") or None, rest.pop("task", None)
    model = str(rest.pop("model", None) or "")
    if not (task := (model and models.guess_task(model)) or task):
        task = "classify" if data and _is_classification_folder(Path(data).expanduser()) else "detect"
    return Job(
        model=model,
        data=data,
        task=task,
        imgsz=trained_size(rest.pop("imgsz", DEFAULTS["imgsz"])),
        epochs=rest.pop("epochs", DEFAULTS["epochs"]),
        device=parse_device(rest.pop("device", None)),
        args=rest,
        trainer=trainer,
    )


def build_job(
    data: str | Path | None,
    args: Mapping[str, Any],
    trainer: str | None = None,
    say: Callable[[str], None] = lambda message: None,
) -> Job:
    given, defaults = dict(args), installed.default_args()
    from_file = read_cfg(Path(str(cfg)).expanduser(), say) if (cfg := given.pop("cfg", None)) else {}
    merged = {key: value for key, value in from_file.items() if value != defaults.get(key) and key != "resume"}
    merged |= check_args(given)
    if merged.get("resume"):
        raise InputError("A resumed run cannot be tuned.", "Drop resume; `yolotune train FILE resume=True` takes it.")
    merged["data"] = data = str(data or merged.get("data") or "")
    if not merged.get("model"):
        classes = data and _is_classification_folder(Path(data).expanduser())
        merged["model"] = models.default_model(merged.get("task") or ("classify" if classes else "detect"))
    return job_of(paths.with_weights_found(merged | {"model": str(merged["model"])}), trainer)


def _is_classification_folder(path: Path) -> bool:
    described = any(path.glob("*.yaml")) or any(path.glob("*.yml"))
    return (path / "train").is_dir() and not (path / "train" / "images").is_dir() and not described

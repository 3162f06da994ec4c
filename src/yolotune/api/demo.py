"""Builds the job for `yolotune sweep --demo`."""

from typing import Any

from filelock import FileLock

from yolotune.dataset.demo import generate
from yolotune.domain.errors import InputError
from yolotune.inputs import models
from yolotune.store import folders


def demo_job(data: str | None, args: dict[str, Any], model: str | None) -> tuple[str, dict[str, Any]]:
    """Return a generated dataset's folder, and the arguments of a job that is small enough for any CPU.

    The dataset stays in the cache, so that the user can train with the sweep's config afterwards.
    """
    if data or "data" in args:
        raise InputError("--demo brings its own dataset.", "Drop --demo, or drop the dataset.")
    args = {"model": "yolo11n.yaml", "imgsz": 128, "epochs": 30} | args
    task = models.guess_task(models.resolve_model(model or str(args["model"]))) or "detect"
    folder = folders.place("demo", task)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not (folder / "complete").exists():
            generate(folder, task)
            (folder / "complete").touch()
    return str(folder), args

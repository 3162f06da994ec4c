"""Finds run folders and reads checkpoints, as the installed Ultralytics release does."""

from pathlib import Path
from types import SimpleNamespace
from typing import Any

from ultralytics.cfg import get_save_dir
from ultralytics.nn.tasks import torch_safe_load
from ultralytics.utils import files

from yolotune.domain.errors import InputError
from yolotune.training.seams import diverted


def runs_folder(project: str | None, task: str) -> Path:
    """Return the folder where this release puts a project's runs."""
    place = SimpleNamespace(project=project, name="run", task=task, mode="train", exist_ok=True)
    with diverted(files, "increment_path", lambda plain, path, **options: path):  # it may make the folder
        return Path(get_save_dir(place)).parent


def unused_folder(folder: str) -> Path:
    return Path(files.increment_path(folder))


def renamed_to_unused(folder: Path, wanted: Path) -> Path:
    """Give the folder that name, or the next that Ultralytics would. Another job may be taking one at the same time."""
    while True:
        target = unused_folder(str(wanted))
        try:
            return folder.rename(target)
        except OSError:
            if not target.exists():
                raise


def checkpoint_state(file: Path) -> tuple[dict[str, Any], bool]:
    """Return the arguments that a checkpoint was trained with, and whether its run has finished."""
    try:
        checkpoint = torch_safe_load(str(file))[0]
    except Exception as error:
        raise InputError(
            f"Cannot load the checkpoint {file}: {error}",
            "If the run was killed while saving it, give resume= its best.pt or an epoch's file.",
        ) from None
    finished = checkpoint.get("epoch", -1) < 0 or checkpoint.get("optimizer") is None
    return dict(checkpoint.get("train_args") or {}), finished

"""Ultralytics' global state: its constants, settings, integrations and accepted arguments."""

import multiprocessing.util
import sys
import tempfile
from pathlib import Path
from typing import Any

from ultralytics.cfg import get_cfg
from ultralytics.data import utils as data_utils
from ultralytics.utils import SETTINGS, callbacks, downloads

from yolotune.domain.errors import InputError
from yolotune.inputs import features
from yolotune.probe.storage import can_be_tmpdir
from yolotune.training.seams import diverted


def _set_constants(**constants: Any) -> None:
    """Set constants in every loaded Ultralytics module. It computes them once, at import, and copies them around."""
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "ultralytics":
            vars(module).update({key: value for key, value in constants.items() if key in vars(module)})


def set_rank(rank: int, local_rank: int) -> None:
    _set_constants(RANK=rank, LOCAL_RANK=local_rank)


def use_folders(folders: dict[str, str]) -> None:
    """Copy the user's `datasets_dir` and `weights_dir` into our scratch settings, in memory only."""
    dict.update(SETTINGS, folders)
    _set_constants(DATASETS_DIR=Path(folders["datasets_dir"]), WEIGHTS_DIR=Path(folders["weights_dir"]))


def refuse_downloads() -> None:
    """Make Ultralytics' downloads fail at once.

    Its AMP check fetches a model, and even a failed try leaves a folder.
    """

    def refuse(*args: Any, **kwargs: Any) -> None:
        raise ConnectionError("yolotune downloads nothing during a trial")

    downloads.safe_download = refuse


def cut_integrations() -> None:
    """Turn off trackers, analytics, Platform callbacks and the font download."""
    callbacks.add_integration_callbacks = lambda instance: None
    data_utils.check_font = lambda *args, **kwargs: None


def make_room_for_sockets() -> None:
    """Make multiprocessing put its sockets in /tmp if TMPDIR's path is too long for them, which would hang workers."""
    if not can_be_tmpdir(tempfile.gettempdir()):
        with diverted(tempfile, "mkdtemp", lambda plain, **options: plain(**options | {"dir": "/tmp"})):
            multiprocessing.util.get_temp_dir()


def accepted(args: dict[str, Any]) -> dict[str, Any]:
    """Adapt the arguments to the installed release. If it has no `channels_last`, an acceleration does that instead."""
    stored = args.get("augmentations")
    if stored and isinstance(stored[0], dict) and not features.restores_transforms():
        import albumentations

        args = args | {"augmentations": [albumentations.from_dict(transform) for transform in stored]}
    return {key: value for key, value in args.items() if key != "channels_last" or features.has_channels_last()}


def check_accepted(args: dict[str, Any]) -> None:
    try:
        get_cfg(overrides=accepted(args))
    except (SyntaxError, TypeError, ValueError) as error:
        raise InputError(f"Ultralytics rejects an argument: {str(error).strip()}", "Correct or drop it.") from None

"""Downloads weights or a dataset for `--download`, or converts an NDJSON dataset.

Run it as `python -m yolotune.training.download KIND NAME`.
"""

import asyncio
import inspect
import json
import os
import sys
from pathlib import Path

from ultralytics.data.converter import convert_ndjson_to_yolo
from ultralytics.data.utils import check_cls_dataset, check_det_dataset
from ultralytics.utils.checks import check_file
from ultralytics.utils.downloads import attempt_download_asset

from yolotune.dataset import archives
from yolotune.training.compat import environment


def _convert(file: Path, local: bool) -> None:
    """Convert an NDJSON dataset to YOLO format, and put its images where training will look for them."""
    options = {"split": "val"} if "split" in inspect.signature(convert_ndjson_to_yolo).parameters else {}
    place = asyncio.run(convert_ndjson_to_yolo(file, archives.folder_for(file) if local else None, **options))
    archives.remember(file, Path(place).absolute())


def main(kind: str, name: str) -> None:
    folders = json.loads(os.environ["YOLOTUNE_FOLDERS"])
    environment.cut_integrations()
    environment.use_folders(folders)
    try:
        if kind == "weights":
            if "://" in name:
                check_file(name, download_dir=folders["weights_dir"])
            else:
                attempt_download_asset(Path(folders["weights_dir"]) / name)
        elif kind.endswith("ndjson"):
            _convert(Path(name), local=kind == "local-ndjson")
        else:
            (check_cls_dataset if kind == "classes" else check_det_dataset)(name)
    except Exception as error:
        sys.exit(f"Ultralytics says: {error}")


if __name__ == "__main__":
    main(*sys.argv[1:])

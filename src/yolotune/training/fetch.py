"""`python -m yolotune.training.fetch dataset|classes|weights NAME`: what `--download` runs."""

import json
import os
import sys
from pathlib import Path

from ultralytics.data.utils import check_cls_dataset, check_det_dataset
from ultralytics.utils.checks import check_file
from ultralytics.utils.downloads import attempt_download_asset

from yolotune.training.compat import environment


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
        else:
            (check_cls_dataset if kind == "classes" else check_det_dataset)(name)
    except Exception as error:
        sys.exit(f"The download failed: {error}")


if __name__ == "__main__":
    main(*sys.argv[1:])

"""The job that these scripts share. Each notes what it saw in saw.txt."""

import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

JOB = {"data": str(Path("data/data.yaml").absolute()), "project": str(Path("runs").absolute()), "imgsz": 64}
JOB |= {"epochs": 3, "batch": 8, "nbs": 8, "optimizer": "SGD", "warmup_epochs": 0, "close_mosaic": 0, "plots": False}


def saw(*values):
    with open("saw.txt", "a") as file:
        print(*values, file=file)


def use_a_fork(file, old, new):
    """Ultralytics is imported from a copy beside the script, with one edit."""
    if not Path("ultralytics").exists():
        shutil.copytree(Path(find_spec("ultralytics").origin).parent, "ultralytics")
        text = (edited := Path("ultralytics", file)).read_text(encoding="utf-8")
        assert old in text
        edited.write_text(text.replace(old, new, 1), encoding="utf-8")
        sys.path_importer_cache.clear()

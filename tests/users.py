"""A user's folder, with a script of `tests/scripts` and all that it needs."""

import dataclasses
import json
import shutil
from pathlib import Path

import yaml

from tests.support import QUICK, ROOT, TINY
from yolotune.dataset.demo import generate
from yolotune.inputs import installed

SCRIPTS = ROOT / "tests" / "scripts"
HALVE = "\n\nclass Halve(torch.nn.Module):\n    def forward(self, x):\n        return x / 2\n"


def fork(folder):
    shutil.copytree(installed.package_dir(), folder / "ultralytics", ignore=shutil.ignore_patterns("*.jpg"))
    with (folder / "ultralytics" / "nn" / "tasks.py").open("a", encoding="utf-8") as file:
        file.write(HALVE)


def labels_as_json(root):
    data = generate(root, "detect", 32, 8, 96)
    rows = {
        f"{file.parent.name}/{file.stem}.jpg": [list(map(float, row.split())) for row in file.read_text().splitlines()]
        for file in root.glob("labels/*/*.txt")
    }
    shutil.rmtree(root / "labels")
    (root / "boxes.json").write_text(json.dumps(rows))
    data.write_text(data.read_text() + "boxes: boxes.json\n")


def home(folder, script=None):
    generate(folder / "data", "detect", 32, 8, 96)
    shutil.copy(TINY, folder / "tiny.yaml")
    model = yaml.safe_load(Path(TINY).read_text())
    model["backbone"].append([-1, 1, "Halve", []])
    model["head"][0][0] = [1, 3]
    (folder / "halved.yaml").write_text(yaml.safe_dump(model))
    if script:
        shutil.copy(SCRIPTS / script, folder)
    if script == "in_a_fork.py":
        fork(folder)
    if script == "own_labels.py":
        labels_as_json(folder / "json")
    return folder


def plan_with(folder, **settings):
    (file := folder.with_suffix(".yaml")).write_text(yaml.safe_dump({"schema": 1, "settings": settings}))
    return file


def tune_briefly(verdict=None):
    """Tuning tries one other batch where it may. With `verdict`, that is what it concludes, whatever the clock says."""
    from yolotune.inputs import presets
    from yolotune.tuning.search.stages import Search

    quick, answer = dataclasses.replace(presets.load_preset(QUICK), candidates={"batch": (8,)}), Search._answer
    presets.load_preset = lambda name: quick
    if verdict:
        sure = {"verdict": verdict, "speedup": 1.5, "interval": (1.4, 1.6)}
        Search._answer = lambda *args: dataclasses.replace(answer(*args), **sure)


def tune_and_confirm():
    tune_briefly("faster")


def weights(folder):
    """Each run's, as bytes. A script's own classes are not here to be unpickled."""
    import zipfile

    found = {}
    for file in sorted(folder.glob("runs/*/weights/last.pt")):
        with zipfile.ZipFile(file) as archive:
            found[file.parents[1].name] = [archive.read(name) for name in archive.namelist() if "/data/" in name]
    return found

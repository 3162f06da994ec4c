"""The user's own layers, trainers and callbacks, through the commands and functions that take a file."""

import json
import os
import sys
from pathlib import Path

import pytest
import yaml

import yolotune
from tests import forked
from tests.support import QUICK, TINY, tree
from tests.users import HALVE, home, plan_with

trains = pytest.mark.trainer
TRAINER = f"""import torch
from ultralytics.models.yolo.detect import DetectionTrainer
from ultralytics.nn import tasks
{HALVE}
tasks.Halve = Halve


class Mine(DetectionTrainer):
    yolotune_may_add_processes = True

    def preprocess_batch(self, batch):
        batch = super().preprocess_batch(batch)
        batch["img"] *= float((self.data["path"] / self.data["gain"]).read_text())
        return batch
"""


@trains
def test_a_trainers_module_registers_layers_and_reads_its_own_keys_in_trials_and_ranks(tmp_path):
    folder = home(tmp_path / "user")
    (folder / "mine.py").write_text(TRAINER)
    (folder / "data" / "gain.txt").write_text("0.5")
    (data := folder / "data" / "data.yaml").write_text(data.read_text() + "gain: gain.txt\n")
    before = tree(folder / "data")
    job = (
        "--model",
        "halved.yaml",
        "--imgsz",
        64,
        "--epochs",
        1,
        "--trainer",
        "mine:Mine",
        "cache=disk",
        "plots=False",
    )
    forked.yolotune(folder, "sweep", data, *job, "--preset", QUICK)
    assert {trial["status"] for trial in json.loads((folder / "yolotune.json").read_text())["trials"]} == {"ok"}
    assert tree(folder / "data") == before
    plan = yaml.safe_load((file := folder / "yolotune.plan.yaml").read_text())
    file.write_text(yaml.safe_dump(plan | {"settings": plan["settings"] | {"ranks": 2}}))
    forked.yolotune(folder, "train", file, f"project={folder / 'runs'}")
    assert (folder / "runs" / "train" / "weights" / "best.pt").exists()


@trains
def test_after_apply_a_trainer_and_callbacks_that_change_the_model_work_on_two_ranks(plan, tmp_path):
    from ultralytics import YOLO

    from tests.faults import Witness

    def freeze_and_prune(trainer):
        for name, weight in trainer.model.named_parameters():
            weight.requires_grad &= "model.1." not in name
            weight.data.mul_(0.5 if "model.0." in name else 1)

    def slow_down(trainer):
        trainer.optimizer.param_groups[0]["initial_lr"] *= 3

    model = YOLO(TINY)
    model.add_callback("on_train_start", freeze_and_prune)
    model.add_callback("on_train_epoch_end", slow_down)
    yolotune.apply(plan(ranks=2), model)
    model.train(trainer=Witness, nbs=16)
    seen = [json.loads(line) for line in (tmp_path / "seen.jsonl").read_text().splitlines()]
    first, second = ([line["weights"] for line in seen if line.get("rank") == rank] for rank in (0, 1))
    assert first == second and len(set(first)) > 1


@trains
@pytest.mark.parametrize("how", ["yolotune.apply(PLAN, model)", "yolotune.enable(PLAN)"], ids=["apply", "enable"])
def test_the_trials_of_tune_run_under_the_plan(how, tmp_path):
    folder = home(tmp_path / "user")
    lines = (
        "import os, yolotune; from ultralytics import YOLO",
        f"PLAN, model = {str(plan_with(folder, batch=8, accelerations=['checkpoint']))!r}, YOLO('tiny.yaml')",
        how,
        "import ultralytics.engine.tuner as t; t.plot_tune_results = print  # older ones cannot plot a fitness of 0",
        "job = dict(data='data/data.yaml', imgsz=64, epochs=1, plots=False, project=os.path.abspath('runs'))",
        "model.tune(iterations=1, space={'lr0': (0.001, 0.01)}, **job)",
    )
    (folder / "tune.py").write_text("\n".join(lines))
    ended = forked.python(folder, "tune.py")
    assert "checkpoint ran for 1" in ended.said[-1]
    assert {yaml.safe_load(file.read_text())["batch"] for file in folder.glob("runs/**/args.yaml")} == {8}


def _find_patches():
    import torch
    from ultralytics import YOLO
    from ultralytics.data import base
    from ultralytics.nn import modules, tasks
    from ultralytics.utils import loss

    from yolotune.training.usercode import patches

    def found():
        return {".".join((patch.module, *patch.path)) for patch in patches.find()}

    YOLO(TINY).predict(torch.zeros(1, 3, 64, 64))
    stock = found()
    assert all(name.endswith((".default_act", ".legacy")) or name.startswith("PIL.") for name in stock), stock
    tasks.CBAM, tasks.C2f, loss.bbox_iou, torch.nn.Mine = modules.CBAM, modules.C3, found, found
    base.BaseDataset.load_image, modules.Detect.max_det = lambda *args: None, 7
    print("yolotune:", json.dumps(sorted(found() - stock)), flush=True)
    sys.exit()


@trains
def test_each_kind_of_patch_is_found_and_stock_ultralytics_has_none(tmp_path):
    assert json.loads(forked.yolotune(home(tmp_path / "user"), first=_find_patches).said[0]) == [
        "torch.nn.Mine",
        "ultralytics.data.base.BaseDataset.load_image",
        "ultralytics.nn.modules.head.Detect.max_det",
        "ultralytics.nn.tasks.C2f",
        "ultralytics.nn.tasks.CBAM",
        "ultralytics.utils.loss.bbox_iou",
    ]


def _write_behind_a_fence():
    import shutil
    import sqlite3

    import cv2
    import numpy as np
    from torch import save

    from yolotune.training.usercode.fence import Fence

    os.mkdir(scratch := os.path.realpath("../scratch"))
    Fence(f"{scratch}/mirror", (scratch,), ()).enable()
    Path("new/deep").mkdir(parents=True)
    Path("new/deep/log").write_text("one")
    with open("new/deep/log", "a") as log:
        log.write("two")
    os.replace("new/deep/log", "tiny.yaml")
    assert Path("tiny.yaml").read_text() == "onetwo"
    with open("halved.yaml", "r+") as file:
        assert file.read() and file.write("more")
    np.save("array", np.ones(2))
    assert Path("array.npy").exists() and np.load("array.npy").sum() == 2
    save({}, "weights.pt")
    assert cv2.imwrite("picture.png", np.zeros((4, 4), np.uint8))
    os.close(os.open("halved.yaml", os.O_WRONLY | os.O_TRUNC))
    shutil.copy2("data/data.yaml", "copied.yaml")
    Path("data/data.yaml").unlink()
    for change in (
        lambda: shutil.rmtree("data"),
        lambda: os.truncate("halved.yaml", 0),
        lambda: os.symlink("data", "link"),
        lambda: sqlite3.connect("tracker.db"),
    ):
        with pytest.raises(PermissionError):
            change()
    sys.exit()


def test_fenced_code_finds_what_it_wrote_and_changes_no_file(tmp_path):
    before = tree(folder := home(tmp_path / "user"))
    forked.yolotune(folder, first=_write_behind_a_fence)
    assert tree(folder) == before

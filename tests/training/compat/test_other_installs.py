"""Releases, installs and launchers that differ from the usual one."""

import ast
import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from packaging.requirements import Requirement

from tests import forked
from tests.support import ROOT, healthy, quick_sweep, swept
from tests.users import fork, home, tune_and_confirm
from yolotune.dataset.demo import generate
from yolotune.inputs import features, installed
from yolotune.training.appliers import ranks
from yolotune.training.ranks import Group


@pytest.mark.parametrize("default, tried", [(False, True), (None, False)], ids=["off by default", "on by default"])
def test_the_layout_that_a_release_does_not_choose_is_tried(monkeypatch, default, tried):
    defaults = installed.default_args() | {"channels_last": default}
    monkeypatch.setattr(features, "default_args", lambda: defaults)
    context = healthy()
    result = swept(
        replace(context, software=replace(context.software, features=features.names())), exhaustive=True, budget=3000
    )
    assert {trial.requested.channels_last for trial in result.trials} == {None, tried}


@pytest.mark.parametrize("device, local_rank, index", [("", 0, 0), (None, 1, 1), ("cuda:2,3", 1, 3)])
def test_a_rank_finds_its_gpu_where_the_job_names_none(monkeypatch, device, local_rank, index):
    monkeypatch.setattr(features, "hides_gpus", lambda: False)
    for owner, name in (
        (torch.cuda, "set_device"),
        (ranks.dist, "init_process_group"),
        (ranks.dist, "broadcast_object_list"),
    ):
        monkeypatch.setattr(owner, name, lambda *args: None)
    trainer = SimpleNamespace(
        device=torch.device("cuda"), args=SimpleNamespace(device=device), save_dir="", last="", best=""
    )
    ranks.RankHook(Group(1, local_rank, 2, "env://")).setup_ddp(trainer, None)
    assert trainer.device == torch.device("cuda", index)


def test_only_torchs_oldest_tree_functions_are_imported():
    nodes = (node for file in (ROOT / "src").rglob("*.py") for node in ast.walk(ast.parse(file.read_bytes())))
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom) and node.module == "torch.utils._pytree"]
    assert {each.name for node in imports for each in node.names} == {"tree_flatten", "tree_unflatten", "tree_map"}


def test_no_typer_is_accepted_that_passes_none_for_a_missing_argument():
    (line,) = (line for line in (ROOT / "pyproject.toml").read_text().splitlines() if '"typer' in line)
    assert "0.17.5" not in Requirement(line.split('"')[1]).specifier


@pytest.mark.trainer
def test_an_unchanged_checkout_is_offered_staging(tmp_path):
    fork(tmp_path)
    data = generate(tmp_path / "data", train=16, val=4, width=1280)
    forked.yolotune(tmp_path, *quick_sweep(data), first=dict)
    result = json.loads((tmp_path / "yolotune.json").read_text())
    assert result["staging"]["writable"] and not result["job"]["own_dataset"]


@pytest.mark.trainer
def test_a_fork_whose_train_takes_its_own_key_is_still_tuned(tmp_path):
    fork(folder := home(tmp_path / "user"))
    model, start = folder / "ultralytics/engine/model.py", "    def train(\n        self,\n        trainer=None,\n"
    text = model.read_text(encoding="utf-8")
    assert start in text
    model.write_text(text.replace(start, f"{start}        teacher=None,\n"), encoding="utf-8")
    call = "train(data='data/data.yaml', imgsz=64, epochs=1, plots=False, project=os.path.abspath('runs'), teacher=3)"
    (folder / "train.py").write_text(f"import os\nfrom ultralytics import YOLO\nYOLO('tiny.yaml').{call}\n")
    ended = forked.yolotune(folder, "run", "--allow", "settings", "--budget", "5m", "train.py", first=tune_and_confirm)
    assert "rejects" not in ended.output and "batch=8 (was 16)" in ended.output

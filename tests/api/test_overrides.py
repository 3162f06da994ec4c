"""What runs is the plan, then a `cfg=` file, then the overrides, and the user is told."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

import yolotune
from tests.support import QUICK, ROOT, TINY, tree
from yolotune.dataset.demo import generate
from yolotune.domain.result import Plan
from yolotune.domain.settings import Settings
from yolotune.inputs import installed
from yolotune.knobs import knob_args

trains = pytest.mark.trainer
# What early releases recorded and today's lack, with the values that have changed in kind since.
OF_8_0 = {
    "image_weights": False, "v5loader": False, "min_memory": False, "fl_gamma": 1.5, "label_smoothing": 0.1,
    "hide_labels": False, "line_thickness": 3, "boxes": True, "int8": True, "half": True, "keras": False,
    "hydra": {"run": {"dir": "."}}, "device": "", "dropout": False, "opset": 17, "workspace": 4, "freeze": "None",
}  # fmt: skip
OF_8_3 = {"crop_fraction": 1.0, "save_hybrid": False, "multi_scale": True, "workspace": "None", "nms": False}
OF_8_4 = {"end2end": None, "multi_scale": 0.0, "augmentations": ["Blur(p=0.5)"], "a_later_key": 6.0, "dis": 6.0}


@pytest.fixture
def runs(monkeypatch):
    """Trains up to the point where Ultralytics takes over, and returns the plan that it is handed."""
    from yolotune.training.run import launcher

    monkeypatch.setattr(launcher, "run_training", lambda started, *more: started.plan)
    return yolotune.train


def test_a_cfg_value_that_equals_ultralytics_default_still_wins(plan, runs, tmp_path, capsys):
    (cfg := tmp_path / "my.yaml").write_text("lr0: 0.01\nfreeze:\nmosaic: 0.5\n")
    ran = runs(plan(train={"lr0": 0.5, "freeze": 3, "mosaic": 0.1}), cfg=cfg, mosaic=1.0).train
    assert (ran["lr0"], ran["freeze"], ran["mosaic"]) == (0.01, None, 1.0)
    assert "lr0=0.01 (was 0.5)" in capsys.readouterr().err


@trains
@pytest.mark.parametrize(
    ("written", "typed"), [({"amp": False}, {"channels_last": False}), ({"channels_last": False}, {"amp": False})]
)
def test_amp_and_channels_last_can_be_turned_off(plan, tmp_path, written, typed):
    from ultralytics import YOLO

    model, contiguous = YOLO(TINY), []
    model.add_callback("on_train_start", lambda t: contiguous.extend(p.is_contiguous() for p in t.model.parameters()))
    yolotune.train(plan("Witness", written, amp="bf16", channels_last=True), model, epochs=1, **typed)
    seen = json.loads((tmp_path / "seen.jsonl").read_text().splitlines()[-1])
    assert seen["network"] == "torch.float32" and contiguous and all(contiguous)


def test_one_line_says_what_was_overridden_and_a_spelling_is_no_difference(plan, runs, own_data, capsys, monkeypatch):
    content = yaml.safe_load((file := plan(workers=2, batch=32)).read_text())
    del content["train"]["batch"]
    file.write_text(yaml.safe_dump(content | {"measured": {"data": str(own_data), "model": TINY}}))
    monkeypatch.chdir(own_data.parent / "images")
    yolotune.apply(file, model := SimpleNamespace(ckpt_path=None, cfg=os.path.relpath(TINY)))
    for spelling in ("../data.yaml", own_data.parent):
        ran = model.train(batch=16, workers=8, data=spelling, imgsz=64)
        assert capsys.readouterr().err == f"yolotune: Overridden in {file}: workers=8 (was 2), batch=16 (was 32).\n"
        assert (ran.settings.workers, ran.settings.batch, ran.train["batch"]) == (8, 16, 16)


def test_rect_is_not_dropped_for_the_sake_of_cpu_ranks(plan, runs, capsys):
    ran = runs(plan(ranks=2, threads=2), rect=True)
    assert (ran.train["rect"], ran.settings.ranks) == (True, 1)
    assert "ranks=1 (was 2)" in capsys.readouterr().err


VALUES = {
    "workers": st.integers(0, 9), "batch": st.sampled_from([8, 16, 64]), "cache": st.sampled_from([False, "ram"]),
    "amp": st.booleans(), "lr0": st.sampled_from([0.01, 0.5]), "epochs": st.sampled_from([3, 100]),
}  # fmt: skip


@given(*[st.fixed_dictionaries({}, optional=VALUES)] * 3)
def test_the_last_word_wins_and_the_settings_agree(tmp_path_factory, written, in_cfg, typed):
    from yolotune.inputs.resolve import resolve

    (cfg := tmp_path_factory.getbasetemp() / "cfg.yaml").write_text(yaml.safe_dump(in_cfg | {"seed": 1}))
    stored = Settings(workers=4, batch=32, amp="fp16", device="0")
    resolved = resolve(Plan(written, stored), typed | {"cfg": cfg})
    assert resolved.plan.train == knob_args(stored) | written | in_cfg | typed | {"seed": 1}
    assert knob_args(resolved.plan.settings).items() <= resolved.plan.train.items()
    assert resolved.plan.settings.differences(stored).keys() <= resolved.overridden.keys()


@trains
@pytest.mark.parametrize("era", [OF_8_0, OF_8_3, OF_8_4])
def test_any_releases_args_yaml_trains_and_leaves_its_own_run_alone(era, own_data, tmp_path, cli):
    (old := tmp_path / "runs" / "old" / "weights").mkdir(parents=True)
    (old / "best.pt").write_text("precious")
    own = {"model": TINY, "data": str(own_data), "imgsz": 64, "epochs": 1, "plots": False, "exist_ok": True}
    own |= {"project": str(tmp_path / "runs"), "name": "old", "save_dir": str(old.parent), "resume": "gone.pt"}
    (file := old.parent / "args.yaml").write_text(yaml.safe_dump(installed.default_args() | era | own))
    before, job = tree(old.parent), yolotune.recommend(args={"cfg": file}).job
    assert job.args.keys() <= installed.default_args().keys() and job.args.get("multi_scale", 0.5) in (0.5, True)
    printed = cli("train", file, "multi_scale=False")
    assert printed.code == 0 and "Left out of" in printed.err and tree(old.parent) == before


def test_a_misspelt_key_is_not_taken_for_a_dead_one(tmp_path):
    (file := tmp_path / "args.yaml").write_text(yaml.safe_dump(installed.default_args() | {"epoch": 5}))
    with pytest.raises(yolotune.InputError, match="Did you mean epochs"):
        yolotune.recommend(args={"cfg": file})


def test_numpys_numbers_and_ranges_are_plain_values():
    job = yolotune.recommend(args={"epochs": np.int64(3), "lr0": np.float64(0.5), "freeze": range(2)}).job
    assert yaml.safe_dump([job.epochs, job.args]) == yaml.safe_dump([3, {"lr0": 0.5, "freeze": [0, 1]}])


@trains
def test_an_object_reaches_every_trial_and_rank(plan, own_data, tmp_path, witness_file):
    def call():
        with witness_file.open("a") as file:
            print(os.getpid(), file=file)

    job = {"model": TINY, "imgsz": 64, "device": "cpu", "trainer": "tests.faults:TakesAnObject"}
    result = yolotune.sweep(own_data, args={"embed": [call]}, preset=QUICK, out=tmp_path / "o.yaml", **job)
    assert len(set(witness_file.read_text().split())) == len(result.trials)
    assert "embed" not in yaml.safe_load((tmp_path / "o.yaml").read_text()) and "Pass it again" in " ".join(
        result.notes
    )
    yolotune.train(plan("TakesAnObject", ranks=2, threads=1), embed=[call], epochs=1)
    assert len(set(witness_file.read_text().split())) == len(result.trials) + 2


SCRIPT = """
import os, sys, albumentations as A, yolotune
from ultralytics import YOLO

class Noting(A.ImageOnlyTransform):
    def apply(self, image, **more):
        with open({log!r}, "a") as file:
            print(os.getpid(), file=file)
        return image

transforms = [A.MedianBlur(), Noting(p=1)]
job = dict(model={model!r}, imgsz=64, epochs=1, device="cpu", preset={preset!r}, out="o.yaml")
result = yolotune.sweep({data!r}, args=dict(augmentations=transforms), **job)
assert len(set(open({log!r}).read().split())) == len(result.trials)
for again in (dict(augmentations=transforms), dict()):
    os.remove({log!r})
    yolotune.apply("o.plan.yaml", model := YOLO({model!r}))
    model.train(project=os.getcwd(), plots=False, **again)
    assert os.path.exists({log!r})
"""


@trains
def test_albumentations_are_used_in_a_sweep_after_apply_and_from_the_plan(own_data, tmp_path):
    if not (folder := ROOT / ".versions" / "albumentations").exists():
        pytest.skip("`.ci/run` installs Albumentations beside the environment")
    if '"augmentations"' not in (installed.package_dir() / "cfg" / "__init__.py").read_text():
        pytest.skip("this Ultralytics release takes no transforms")
    script = SCRIPT.format(log=str(tmp_path / "log"), model=TINY, preset=QUICK, data=str(own_data))
    env = {"PYTHONPATH": f"{os.environ['PYTHONPATH']}{os.pathsep}{folder}", "NO_ALBUMENTATIONS_UPDATE": "1"}
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=os.environ | env, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()[-3000:]
    assert "MedianBlur" in Path(tmp_path / "o.yaml").read_text()


def test_a_configs_own_cfg_and_outputs_are_honoured_and_its_typos_are_not(runs, own_data, tmp_path):
    (hyp := tmp_path / "hyp.yaml").write_text("box: 1.25\nepochs: 9\n")
    own = {"model": TINY, "data": str(own_data), "epochs": 3, "mode": "train", "save_dir": "there", "exist_ok": True}
    (file := tmp_path / "c.yaml").write_text(yaml.safe_dump(own | {"cfg": str(hyp)}))
    assert [runs(file).train[key] for key in ("box", "epochs", "save_dir", "exist_ok")] == [1.25, 3, "there", True]
    file.write_text(yaml.safe_dump(own | {"mosiac": 0}))
    with pytest.raises(yolotune.InputError, match="Did you mean mosaic"):
        runs(file)


def test_data_that_ultralytics_fetches_or_unpacks_reaches_it_unchanged(plan, runs, own_data, tmp_path):
    (archive := tmp_path / "d.zip").write_bytes(b"PK")
    for data in (str(archive), "https://example.invalid/d.zip", [str(own_data), str(own_data)]):
        assert runs(plan(), data=data).train["data"] == data


def test_a_plan_stages_anew_when_its_data_yaml_points_elsewhere(plan, tmp_path, monkeypatch):
    monkeypatch.setattr("yolotune.training.run.launcher.run_training", lambda started, *more: started)
    copies = []
    for place in ("one", "two"):
        source = generate(tmp_path / place / "set", train=2, val=1)
        (data := tmp_path / "d.yaml").write_text(f"path: {source.parent}\n{source.read_text()}")
        copies.append(yolotune.train(plan(staged=True), data=data).copy)
    assert len(set(copies)) == 2

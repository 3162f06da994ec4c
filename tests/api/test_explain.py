"""`explain` of run folders and of running trainings, and the warning of a leak."""

import dataclasses
import json
import os
import pickle
import random
import subprocess
import zipfile
from pathlib import Path

import psutil
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

import yolotune
from tests import forked
from tests.support import TINY, tree, wait_for
from yolotune.advice import explain_running
from yolotune.dataset.demo import generate
from yolotune.domain.explanation import Activity, Explanation, Observation
from yolotune.domain.growth import steady_growth
from yolotune.domain.limits import TimeSpent
from yolotune.domain.units import GIB, MIB
from yolotune.probe.running import reading_share, stacks
from yolotune.report.explanation import show
from yolotune.report.terminal import Screen

trains = pytest.mark.trainer


def run_folder(seconds, seed=0, noise=0.05, resumed_at=None, **args):
    (folder := Path("runs/train")).mkdir(parents=True, exist_ok=True)
    rows, clock, draws = ["epoch,time,train/box_loss"], 0, random.Random(seed)
    for number, each in enumerate(seconds, 1):
        clock = clock * (number != resumed_at) + each * draws.lognormvariate(0, noise)
        rows.append(f"{number},{clock:.6g},1.5")
    (folder / "results.csv").write_text("\n".join(rows) + "\n")
    (folder / "args.yaml").write_text(yaml.safe_dump({"epochs": len(seconds), "mosaic": 1.0, "model": TINY} | args))
    return folder


def found(folder):
    explanation = yolotune.explain(folder)
    return {each.id: each.message for each in explanation.findings if "On this machine" not in each.message}


@pytest.mark.parametrize(
    "seconds, name, words",
    [
        ([60] * 30 + [90] * 20, "slowdown", "at epoch 31"),
        ([60] * 40 + [100] * 15 + [60] * 45, "slowdown", "at epoch 41, and recovered"),
        ([60 + number for number in range(50)], "drift", "steadily"),
        ([60] * 20 + [400] + [60] * 20, "stalls", "Epoch 21"),
        ([300] + [60] * 20, "slow-start", "Epoch 1"),
    ],
)
def test_each_planted_change_is_found_and_nothing_else(cli, seconds, name, words):
    findings = found(run_folder(seconds))
    assert list(findings) == [name] and words in findings[name]


def test_noise_and_a_resume_are_no_finding(cli):
    for seed in range(20):
        assert not found(run_folder([60] * (8 + 5 * seed), seed, noise=0.1, resumed_at=5))
    assert not found(run_folder([60] * 19 + [150], val=False))
    assert yolotune.explain(run_folder([60] * 9, noise=0, resumed_at=5)).epoch_seconds == 60


@pytest.mark.parametrize("closed, limit", [(35, "loader"), (59, None)])
def test_epochs_that_speed_up_without_mosaic_name_the_loader(cli, closed, limit):
    printed = json.loads(cli("explain", run_folder([60] * 20 + [closed] * 10, close_mosaic=10), "--json").out)
    assert printed["limit"] == limit and printed["epoch_seconds"] > 50 and isinstance(printed["findings"], list)


def test_a_results_file_as_people_save_it(cli):
    clean = yolotune.explain(folder := run_folder([60] * 5))
    text = (file := folder / "results.csv").read_text()
    quoted = "\n".join(",".join(f'"{cell}"' for cell in line.split(",")) for line in text.splitlines())
    for saved in (
        f"\ufeff{text}".replace("\n", "\r\n"),
        text.replace(",", ",   "),
        f"{text}6,3",
        f"{text},,\n",
        quoted,
    ):
        file.write_bytes(saved.encode())
        assert yolotune.explain(file).epochs == clean.epochs
    for saved, cause in ((text.replace(",", ";"), "between commas"), (text.replace("\n3,", "\n3,x"), "row 3")):
        file.write_text(saved)
        assert (printed := cli("explain", folder)).code == 2 and cause in printed.err


def test_a_standalone_scripts_folder_has_no_times(cli):
    Path("opt.yaml").write_text("data: my data.yaml\nbatch_size: 8\nworkers: 4\ndevice: cpu\n")
    Path("results.csv").write_text("               epoch,      train/box_loss\n                   0,   0.1\n")
    printed = cli("explain", ".").out
    assert all(words in printed for words in ("no epoch times", "workers=4", "yolotune sweep 'my data.yaml'"))


def test_a_checkpoints_code_is_never_run(cli):
    class Planted:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    (weights := run_folder([60] * 3, batch=-1) / "weights").mkdir()
    with zipfile.ZipFile(weights / "last.pt", "w") as archive:
        archive.writestr("last/data.pkl", pickle.dumps({"model": Planted(), "train_args": {"batch": 43}}))
    assert yolotune.explain(weights).settings["batch"] == "43 (not the -1 in args.yaml)" and not Path("ran").exists()


def test_bad_input_names_its_cause(cli):
    run_folder([60])
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as other:
        for words, cause in (
            ((), "Name one run"),
            (("runs", "--pid", 1), "Name one run"),
            (("nowhere",), "nothing at"),
            ((Path(TINY).parent,), "holds no runs"),
            (("--pid", 2**22 + 1), "No process"),
            (("--pid", other.pid), "is not Python"),
            (("--pid", other.pid, "--seconds", "long"), "--seconds"),
        ):
            assert (printed := cli("explain", *words)).code == 2 and cause in printed.err


@trains
def test_a_slowdown_planted_in_a_real_run_is_found(own_data, tmp_path, monkeypatch):
    import time
    from types import SimpleNamespace

    from ultralytics import YOLO
    from ultralytics.engine import trainer

    clock = [0.0]  # the trainer's own, so that the test does not depend on this machine's speed
    monkeypatch.setattr(trainer, "time", SimpleNamespace(**vars(time) | {"time": lambda: clock[0]}))
    model = YOLO(TINY)
    model.add_callback("on_train_epoch_end", lambda run: clock.insert(0, clock[0] + (10 if run.epoch < 4 else 25)))
    model.train(data=str(own_data), imgsz=64, epochs=7, close_mosaic=0, plots=False, project=tmp_path, val=False)
    before, explanation = tree(tmp_path), yolotune.explain(tmp_path / "train")
    assert "at epoch 5: 25.0 s in epochs 5–6, 2.50× the 10.0 s" in explanation.findings[0].message
    assert explanation.settings["workers"] == "0 (not the 8 in args.yaml)" and tree(tmp_path) == before
    assert explanation.command == f"yolotune sweep cfg={tmp_path}/train/args.yaml"


def _train_for_ever(data, model, workers):
    from ultralytics import YOLO

    network = YOLO(model)
    network.add_callback("on_train_batch_end", lambda trainer: Path("steady").touch())
    network.add_callback("on_pretrain_routine_start", lambda trainer: setattr(trainer.args, "workers", workers))
    args = {"imgsz": 64, "batch": 8, "epochs": 999, "plots": False, "val": False, "save": False}
    network.train(data=data, project=os.getcwd(), optimizer="SGD", **args)  # one step of MuSGD can outlast the watch


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    data = generate(tmp_path_factory.mktemp("photos"), train=1, val=1, width=2400)
    for first in list(data.parent.glob("*/train/*")):
        for number in range(1, 400):
            os.link(first, first.with_stem(f"{number:05}"))
    return data


@trains
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("limit", ["loader", "device"])
def test_it_names_the_limit_of_a_real_training_with_its_stack_and_without(limit, workers, photos, tmp_path):
    data = photos if limit == "loader" else generate(tmp_path / "data", train=400, val=1, width=64)
    with forked.running(
        tmp_path, _train_for_ever, str(data), TINY if limit == "loader" else "yolo11n.yaml", workers
    ) as pid:
        wait_for((tmp_path / "steady").exists)
        named = psutil.Process(pid).children()[0].pid if workers else pid
        explanation = yolotune.explain(pid=named, seconds=3)
        assert psutil.Process(pid).is_running()
    seen = explanation.observation
    assert (explanation.limit, seen.pid) == (limit, pid), explanation.evidence
    assert explain_running.explained(dataclasses.replace(seen, phases={})).limit == limit, explanation.evidence


BUSY, RESTING, READING = Activity(1, 1, 0), Activity(0.3, 0.3, 0), Activity(0.2, 0.2, 0.8)


@pytest.mark.parametrize(
    "trainer, workers, more, limit",
    [
        (BUSY, [RESTING] * 8, {"gpu_percent": 95}, "device"),
        (BUSY, [RESTING] * 8, {"gpu_percent": 17}, "launches"),
        (RESTING, [BUSY] * 2 + [Activity(0, 0, 0)] * 4, {"gpu_percent": 30}, "loader"),
        (RESTING, [READING] * 8, {"gpu_percent": 10}, "storage"),
        (BUSY, [RESTING] * 8, {"gpu_percent": 95, "gpu_is_shared": True}, None),
        (RESTING, [RESTING] * 8, {"gpu_percent": 5}, None),
        (BUSY, [RESTING] * 8, {}, None),
        (BUSY, [Activity(0, 0, 0)] * 8, {"gpu_percent": 0}, None),
        (Activity(0, 0, 0), [BUSY], {}, None),
        (RESTING, [RESTING], {"phases": {"loader": 0.9, "step": 0.1}}, None),
        (BUSY, [], {"gpu_percent": 35, "reading_share": 0.4}, "loader"),
        (BUSY, [], {"gpu_percent": 20, "reading_share": 0.0}, None),
    ],
)
def test_the_limits_of_a_simulated_gpu(trainer, workers, more, limit):
    assert (
        explain_running.explained(Observation(1, 10, (trainer,), tuple(workers), on_a_gpu=True, **more)).limit == limit
    )


@pytest.mark.parametrize(
    "frames, limit",
    [
        ("train (train.py:382);__iter__ (utils/dataloaders.py:239);get (queue.py:180)", "loader"),
        ("train (train_dual.py:350);run (val_dual.py:190);__next__ (dataloader.py:733)", "validation"),
        ("_do_train (engine/trainer.py:620);save_model (engine/trainer.py:760)", "checkpoint"),
        ("train (train.py:410);backward (torch/_tensor.py:630)", "device"),
    ],
)
def test_stacks_of_ultralytics_and_of_the_standalone_scripts(frames, limit):
    phases = stacks.shares(
        f"<module> (train.py:9);{frames} 90\n_bootstrap (threading.py:1);_pin_memory_loop (a.py:1) 900"
    )
    assert explain_running.explained(Observation(1, 10, (BUSY,), (BUSY,), phases=phases)).limit == limit


@pytest.mark.parametrize("trainer, waits", [(BUSY, False), (Activity(0.1, 0.1, 0), True)])
def test_only_an_idle_trainer_is_said_to_wait(trainer, waits):
    explanation = explain_running.explained(Observation(1, 3, (trainer,), (Activity(0, 0, 0),) * 8))
    assert explanation.limit is None and any("It waits" in line for line in explanation.evidence) == waits


def test_memory_that_grows_while_it_is_watched():
    def findings(step):
        held = tuple(GIB + step * number for number in range(11))
        return explain_running.explained(
            Observation(1, 10, (BUSY,), memory_bytes=held, available_bytes=8 * GIB)
        ).findings

    assert "600 MiB a minute" in findings(10 * MIB)[0].message and not findings(MIB // 10)


@given(st.integers(4, 40), st.floats(1, 1e3), st.floats(0.1, 0.6))
def test_a_line_is_growth_and_a_cache_that_fills_is_not(count, step, decay):
    assert steady_growth([5e3 + step * number for number in range(count)]) == pytest.approx(step)
    assert steady_growth([5e3 - step * decay**number for number in range(count)]) is None


LEAKING = """
import sys, numpy, psutil, yolotune
from ultralytics import YOLO

def at_the_end_of_an_epoch(trainer):
    kept.append(numpy.ones(int(sys.argv[2]), numpy.uint8))
    trainer.stop = trainer.epoch == 7

model, kept = YOLO(sys.argv[3]), []
model.add_callback("on_train_epoch_end", at_the_end_of_an_epoch)
yolotune.train(sys.argv[1], model, epochs=psutil.virtual_memory().total // 2**25, val=False)
assert len(kept) == 8
"""


@trains
@pytest.mark.parametrize("leaks", [True, False])
def test_a_planted_leak_is_warned_of_once_and_a_healthy_run_is_not(leaks, plan, tmp_path):
    """In a new process, because this one may fill the leak from memory that earlier tests have freed."""
    (folder := tmp_path / "script").mkdir()
    (folder / "leak.py").write_text(LEAKING)
    ended = forked.python(folder, "leak.py", str(plan()), str(64 * MIB * leaks), TINY)
    assert ended.output.count("RAM use grows by") == leaks


@pytest.mark.parametrize("calls, least, most", [(2, 0.9, 1.0), (16, 0.0, 0.2)], ids=["one image", "a whole batch"])
def test_evenly_spaced_reads_are_loading_only_if_each_is_one_image(calls, least, most):
    assert least <= reading_share([(0.06 * poll, calls) for poll in range(50)], 3.0) <= most


def test_quoted_numbers_in_args_yaml_are_numbers():
    folder = run_folder([100] * 20 + [60] * 10, epochs="30", close_mosaic="10", mosaic="1.0")
    assert yolotune.explain(folder).limit == "loader"


def test_a_projects_runs_are_compared_in_one_table(cli):
    same = {"imgsz": 640, "device": "0", "workers": 8}
    run_folder([60] * 5, noise=0, batch=16, lr0=0.01, name="a", **same).rename("runs/a")
    run_folder([30] * 4, noise=0, batch=32, lr0=0.01, name="b", newer_key=1, **same).rename("runs/b")
    (run_folder([1], **same) / "results.csv").write_text("epoch;time\n1;5\n")
    runs = {run["name"]: run for run in json.loads(cli("explain", "runs", "--json").out)["runs"]}
    assert [(runs[name]["epoch_seconds"], runs[name]["seconds"]) for name in "ab"] == [(60, 300), (30, 120)]
    assert runs["b"]["differs"] == {"batch": "32", "epochs": "4"} and len(runs) == 2
    printed = cli("explain", "runs").out
    assert "batch=16" in printed and "imgsz=640" in printed.split("All ran with")[1] and "Left out" in printed


@pytest.mark.parametrize(
    "spent, limit",
    [
        (TimeSpent(3, 7, 1, 1, overlaps=True), "loader"),
        (TimeSpent(3, 7, 1, 1, overlaps=False), "device"),
        (TimeSpent(3, 7, 1, 1, overlaps=True, gpu_percent=95), "device"),
        (TimeSpent(0, 7, 1, 1, overlaps=True, gpu_percent=25), "launches"),
        (TimeSpent(1, 2, 9, 1, overlaps=True), "validation"),
        (TimeSpent(1, 2, 1, 9, overlaps=True), "checkpoint"),
    ],
)
def test_the_limit_follows_from_where_the_time_went(spent, limit):
    assert spent.limit == limit


@trains
@pytest.mark.parametrize("limit", ["loader", "device", "validation"])
def test_it_names_the_limit_of_a_run_that_yolotune_trained(plan, tmp_path, monkeypatch, limit):
    import time

    from ultralytics.data.base import BaseDataset
    from ultralytics.models.yolo.detect import DetectionTrainer, DetectionValidator

    places = {
        "loader": (BaseDataset, "__getitem__"),
        "device": (DetectionTrainer, "preprocess_batch"),
        "validation": (DetectionValidator, "get_stats"),
    }
    plain, clock, lost = getattr(*places[limit]), time.perf_counter, [0]

    def slow(self, *args):  # by a clock of our own, so that the test does not depend on this machine's speed
        lost[0] += 100 * getattr(self, "augment", True)
        return plain(self, *args)

    monkeypatch.setattr(*places[limit], slow)
    monkeypatch.setattr(time, "perf_counter", lambda: clock() + lost[0])
    yolotune.train(plan(threads=1))
    explanation = yolotune.explain(tmp_path / "runs/a")
    assert explanation.limit == limit and "recorded where its time went" in explanation.evidence[0]
    assert yolotune.explain(tmp_path / "runs").runs[0].limit == limit


@trains
@pytest.mark.parametrize("amp", ["bf16", "off"])
def test_a_runs_arguments_and_checkpoint_show_its_precision(plan, tmp_path, amp):
    from ultralytics import YOLO

    yolotune.train(plan(amp=amp, train={"epochs": 1}))
    folder = tmp_path / "runs/a"
    assert ("amp=bf16" in (folder / "args.yaml").read_text()) == (amp == "bf16")
    marked = getattr(YOLO(folder / "weights/last.pt").model, "yolotune", {})
    assert marked == ({"amp": "bf16"} if amp == "bf16" else {})


def test_a_watched_run_is_not_told_to_start_under_yolotune(capsys):
    show(Screen(), Explanation("loader", (), observation=Observation(1, 1, ())))
    assert "yolotune train" not in (printed := capsys.readouterr().out) and "yolotune explain RUN_FOLDER" in printed

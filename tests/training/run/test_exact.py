"""A run that is stopped, and started again by the same command, ends as an unbroken one does, with no tolerance."""

import csv
import functools
import inspect
import random
import re
import shutil
import signal

import pytest
import torch
import yaml

from tests import forked, stopping
from tests.support import ROOT, finish_under_torchrun, needs_model, tiny, torchrun_nodes, wait_for
from yolotune.dataset.demo import generate
from yolotune.training.accelerations.checks.compare import identical
from yolotune.training.run.keeping import state_file

pytestmark = pytest.mark.trainer
# Seven batches an epoch, and a step after every third, so that gradients are pending when an epoch ends.
JOB = {"imgsz": 64, "epochs": 5, "batch": 4, "nbs": 12, "warmup_epochs": 1.5, "close_mosaic": 2, "plots": False}
KILL, TERM, INT = signal.SIGKILL, signal.SIGTERM, signal.SIGINT


@pytest.fixture
def job(tmp_path, on_the_gpu):
    """Writes a plan, and returns a function that gives a folder of its own and the command to run there."""

    def write(task="detect", train=None, **settings):
        data = generate(tmp_path / "data", task, 26, 6, 96)
        args = JOB | {"model": tiny(task, tmp_path), "task": task, "data": str(data), "name": "a"} | (train or {})
        settings = {"batch": args["batch"], "device": "0" if on_the_gpu else "cpu"} | settings
        (plan := tmp_path / "plan.yaml").write_text(yaml.safe_dump({"schema": 1, "train": args, "settings": settings}))

        def at(name, resume="auto"):
            (folder := tmp_path / name).mkdir()
            return folder, ["train", plan, f"project={folder}", f"resume={resume}"]

        return at

    return write


def assert_exact(at, *stops, env=None):
    (whole, unbroken), (broken, words) = at("whole"), at("broken")
    forked.yolotune(whole, *unbroken, env=env)
    for stop in stops:
        stopping.stopped(broken, words, functools.partial(stopping.at_a_batch, *stop), env)
    said = forked.yolotune(broken, *words, env=env).said
    assert any("Going on with the run" in line for line in said) and not any("exact" in line for line in said), said
    assert stopping.differences(broken / "a", whole / "a") == []
    assert [path.name for path in broken.iterdir()] == ["a"]
    wait_for(lambda: not stopping.processes_in(broken), 30)
    return said


CASES = {
    "detect": ("detect", {}, {}, [(1, 4, TERM), (3, 4, INT)]),
    "detect-workers": ("detect", {}, {"workers": 2, "accelerations": ["image_cache"]}, [(2, 4, KILL), (4, 4, TERM)]),
    "segment-workers": ("segment", {"optimizer": "SGD"}, {"workers": 3}, [(1, 4, INT), (3, 4, KILL)]),
    "classify": ("classify", {"dropout": 0.2}, {}, [(1, 4, KILL), (2, 4, INT)]),
    "ranks-workers": ("detect", {"imgsz": 96}, {"ranks": 2, "workers": 1}, [(1, 4, KILL), (4, 4, TERM)]),
    "segment": ("segment", {"mixup": 0.5, "copy_paste": 0.5}, {}, [(2, 4, TERM), (4, 4, KILL)]),
    "classify-with-workers": ("classify", {}, {"workers": 2}, [(1, 4, TERM), (3, 4, KILL)]),
    "ranks-of-segment": ("segment", {}, {"ranks": 2}, [(2, 4, INT), (3, 4, KILL)]),
    "ranks-of-classify": ("classify", {}, {"ranks": 2, "workers": 2}, [(1, 4, TERM), (2, 4, INT)]),
    "ram-and-no-saves": ("pose", {"save": False, "val": False, "cos_lr": True}, {"cache": "ram"}, [(2, 6), (4, 6)]),
}
IN_CI = ("detect", "detect-workers", "segment-workers", "classify", "ranks-workers")


@pytest.mark.parametrize("case", [pytest.param(n, marks=() if n in IN_CI else pytest.mark.thorough) for n in CASES])
def test_stopped_twice_in_mid_epoch(job, case):
    task, args, settings, stops = CASES[case]
    assert_exact(job(task, args, **settings), *stops)


@pytest.mark.thorough
def test_yolo26_with_musgd(job):
    needs_model("yolo26n")
    assert_exact(job(train={"model": "yolo26n.yaml", "optimizer": "MuSGD", "epochs": 3}, channels_last=True), (2, 4))


@pytest.mark.thorough
def test_spawned_workers_with_albumentations(job):
    if not (folder := ROOT / ".versions" / "albumentations").is_dir():
        pytest.skip("`.ci/run` installs Albumentations beside the environment")
    blur = {"transform": {"__class_fullname__": "Blur", "p": 0.5}}
    env = {"YOLOTUNE_START_METHOD": "spawn", "PYTHONPATH": f"{folder}:{ROOT}"}
    at = job(train={"augmentations": [blur], "epochs": 3, "close_mosaic": 0}, workers=1)
    assert_exact(at, (2, 4), env=env)


@pytest.mark.thorough
def test_under_torchrun(job):
    at = job(threads=1)
    (whole, unbroken), (broken, words) = at("whole"), at("broken")
    finish_under_torchrun(whole, *unbroken)
    with torchrun_nodes(broken, *words):
        wait_for(lambda: len(stopping.rows(broken / "a")) >= 2, 200)
    assert len(stopping.rows(broken / "a")) < JOB["epochs"]
    for _ in range(2):  # the second finds it finished
        finish_under_torchrun(broken, *words)
        assert stopping.differences(broken / "a", whole / "a") == []
        assert [path.name for path in broken.iterdir()] == ["a"]


@pytest.mark.gpu
def test_on_a_gpu_with_accelerations(job):
    names = ["graph", "loss", "optimizer", "augment", "image_cache", "validation", "checkpoint"]
    said = assert_exact(
        job(train={"epochs": 4}, workers=1, amp="fp16", accelerations=names), (1, 4, TERM), (3, 4, KILL)
    )
    assert not any(" is off" in line for line in said), said


def test_a_batch_that_was_halved_stays_so(job):
    from ultralytics.engine.trainer import BaseTrainer

    if "_oom_retries" not in inspect.getsource(BaseTrainer):
        pytest.skip("this release never halves the batch")
    at = job(train={"batch": 8, "nbs": 24, "epochs": 4})
    (whole, unbroken), (broken, words) = at("whole"), at("broken")
    forked.yolotune(whole, *unbroken, first=functools.partial(stopping.short_of_memory, dict))
    stop = functools.partial(stopping.at_a_batch, 2, 4)
    stopping.stopped(broken, words, functools.partial(stopping.short_of_memory, stop))
    forked.yolotune(broken, *words)  # with memory to spare
    assert state_file.read(broken / "a").batch == 4 and stopping.differences(broken / "a", whole / "a") == []


@pytest.mark.thorough  # a slow machine could use up its time before the stop
def test_a_run_by_the_clock_counts_the_time_that_it_has_had(job):
    folder, words = job(train={"time": 6 / 3600, "close_mosaic": 0})("timed")
    stopping.stopped(folder, words, functools.partial(stopping.at_a_batch, 1, 4))
    before = state_file.read(folder / "a")
    forked.yolotune(folder, *words)
    with (folder / "a/results.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [int(row["epoch"]) for row in rows] == [*range(1, len(rows) + 1)]
    assert float(rows[before.epochs_done]["time"]) > before.seconds and state_file.read(folder / "a").results


def test_keeping_the_state_changes_nothing_and_ultralytics_can_still_resume(job):
    at = job(workers=2)
    (kept, words), (plain, plain_words), (theirs, their_words) = at("kept"), at("plain", False), at("theirs")
    forked.yolotune(kept, *words), forked.yolotune(plain, *plain_words)
    weights = [
        torch.load(each / "a/weights/last.pt", weights_only=False)["model"].state_dict() for each in (kept, plain)
    ]
    assert identical(*weights) and stopping.rows(kept / "a") == stopping.rows(plain / "a")

    stopping.stopped(theirs, their_words, functools.partial(stopping.at_a_batch, 2, 6))
    (theirs / "again.py").write_text("from ultralytics import YOLO\nYOLO('a/weights/last.pt').train(resume=True)")
    forked.python(theirs, "again.py")
    assert [row["epoch"] for row in stopping.rows(theirs / "a")] == list("12345")
    assert any("has finished" in line for line in forked.yolotune(theirs, *their_words).said)


@pytest.mark.parametrize(
    "seed, kills", [(0, 6), *(pytest.param(seed, 50, marks=pytest.mark.thorough) for seed in range(1, 5))]
)
def test_killed_at_random_moments(job, seed, kills):
    at, rng = job(train={"epochs": 4, "batch": 8, "nbs": 24}, workers=seed % 2), random.Random(seed)
    whole, words = at("whole")
    forked.yolotune(whole, *words)
    seconds = (whole / "a/yolotune.state").stat().st_mtime - (whole / "a/args.yaml").stat().st_mtime
    broken, words = at("broken")
    while kills:
        finished = stopping.rows(broken / "a")
        first = functools.partial(stopping.after_a_while, rng.uniform(0, 0.7 * seconds))
        ended = forked.yolotune(broken, *words, code=None, first=first)
        assert ended.code in {0, -KILL}, ended.output[-4000:]
        kills -= bool(ended.code)
        assert not re.search(rf" {len(finished)}/4 +[\d.]+G ", ended.output), "a finished epoch was trained again"
        now = stopping.rows(broken / "a")
        assert len(now) >= len(finished) and now == stopping.rows(whole / "a")[: len(now)]
        if ended.code and not kills:
            forked.yolotune(broken, *words)
        if not (ended.code and kills):
            assert stopping.differences(broken / "a", whole / "a") == []
            shutil.rmtree(broken / "a")

"""On a GPU we take little more memory than plain Ultralytics, and give ours up before a job would fail."""

import dataclasses
import gc
import json
import random
import sys

import pytest
import torch
import yaml
from ultralytics.engine.trainer import BaseTrainer

from benchmarks import simulated_gpu
from benchmarks.simulated_gpu import EVERY
from tests import forked, users
from tests.support import TINY
from tests.whole_runs import ALL, apart, train
from yolotune.dataset.demo import generate
from yolotune.domain.errors import OUT_OF_MEMORY
from yolotune.domain.settings import Settings
from yolotune.training.accelerations.state import workspace
from yolotune.training.accelerations.state.pool import GraphPool
from yolotune.training.trainer import CaptureFailed

pytestmark = [pytest.mark.trainer, pytest.mark.gpu, pytest.mark.usefixtures("trained_before")]
halving = pytest.mark.skipif(not hasattr(BaseTrainer, "_build_train_pipeline"), reason="this release does not halve")
ERRORS = [
    lambda: torch.cuda.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 MiB"),
    lambda: RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    lambda: RuntimeError("GET was unable to find an engine to execute this computation"),
    lambda: RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR"),
]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Three whole batches and half a batch."""
    return generate(tmp_path_factory.mktemp("data"), "detect", 14, 4, 96)


def assert_same(ours, plain):
    assert ours.trainer.batch_size == plain.trainer.batch_size and max(apart(ours, plain).values()) < 1e-3


@pytest.mark.simulated
@pytest.mark.sampled("320")
@pytest.mark.parametrize("imgsz", [320, 640])
def test_the_peak_is_near_plains_and_later_epochs_record_nothing(tmp_path, monkeypatch, imgsz):
    monkeypatch.setenv("NULLGPU_NOISE", "1")
    monkeypatch.setenv("NULLGPU_MIB", "8000")
    job = {"data": generate(tmp_path / "data", "detect", 56, 32, imgsz), "imgsz": imgsz}
    plain = simulated_gpu.memory("yolo11n.yaml", tmp_path, (), epochs=1, **job)
    ours = simulated_gpu.memory("yolo11n.yaml", tmp_path, EVERY, epochs=3, **job)
    assert ours.peak_mib <= 1.25 * plain.peak_mib and ours.captures[0] >= 4 and not ours.captures[2], (ours, plain)


def test_the_last_batch_and_validation_borrow_the_graphs_memory_and_leave_them_whole(data, tmp_path, monkeypatch):
    closed, lent, close = [], [], GraphPool.close
    monkeypatch.setattr(GraphPool, "close", lambda self: closed.append(len(lent)) or close(self))

    def watch(trainer):
        plain = trainer.validator.postprocess
        trainer.validator.postprocess = lambda found: lent.append(workspace.of(trainer).pool._is_lent) or plain(found)

    job = {"val": True, "epochs": 4, "close_mosaic": 0}
    plain = train(TINY, data, tmp_path, **job)
    ours = train(TINY, data, tmp_path, ALL, plain, {"on_train_start": watch}, **job)
    assert_same(ours, plain)
    assert lent == [True] * 4 and set(closed) == {4} and ours.usage["graph"].fell_back == 1 + 4
    assert ours.trainer.metrics == pytest.approx(plain.trainer.metrics, rel=1e-3)


@pytest.mark.parametrize("size", [16, 1 << 20], ids=["small", "large"])
def test_a_tensor_that_validation_keeps_is_never_overwritten(data, tmp_path, size):
    kept = []

    def keeping(trainer):
        plain = trainer.validator.postprocess
        trainer.validator.postprocess = lambda found: kept.append(torch.ones(size, device="cuda")) or plain(found)

    job = {"val": True, "imgsz": 512, "epochs": 2, "close_mosaic": 0}
    ours = train(TINY, data, tmp_path, ALL, callbacks={"on_train_start": keeping}, **job)
    assert len(kept) == 2 and all(bool((each == 1).all()) for each in kept)
    assert ours.usage["graph"].ran == (5 if size == 16 else 4)  # only a large one makes it record again


def test_a_finished_run_gives_the_graphs_memory_back(data, tmp_path):
    train(TINY, data, tmp_path, ALL, epochs=2)
    assert not [
        each for each in torch.cuda.memory_snapshot() if any(each["segment_pool_id"]) and not each["active_size"]
    ]


class Planting:
    """Fails one allocation, by its number from the start of training."""

    def __init__(self, monkeypatch, number=None, error=None):
        from tests.nullgpu import dispatch

        self.count, self._number, self._error, self.inside = 0, number, error, None
        self.callbacks = {"on_pretrain_routine_end": lambda t: monkeypatch.setattr(dispatch, "before_allocating", self)}

    def __call__(self):
        self.count += 1
        if self.count == self._number:
            frame, self.inside = sys._getframe(), []
            while frame := frame.f_back:
                self.inside.append((frame.f_globals["__name__"], frame.f_code.co_name))
            raise self._error()

    @property
    def plain_allocates_too(self):
        """Whether it was in Ultralytics' loop itself, in our version of its running mean, or in the test's diary."""
        module = next(name for name, _ in self.inside if name.startswith(("ultralytics", "yolotune", "tests.whole")))
        in_the_loop = ("ultralytics.engine.trainer", "_do_train") in self.inside and not any(
            function in {"_guarded", "_start"} for _, function in self.inside
        )
        return in_the_loop and module.endswith(("engine.trainer", "optimizer.progress", "whole_runs"))


@pytest.mark.simulated
@pytest.mark.sampled("0")
@pytest.mark.parametrize("seed", range(8))
def test_memory_that_runs_out_at_any_allocation_never_ends_worse_than_plain(data, tmp_path, monkeypatch, seed):
    job, rng = {"epochs": 2, "val": True, "close_mosaic": 0, "check": True, "hsv_h": 0}, random.Random(seed)
    names = [name for name in EVERY if name != "augment"]  # whose pixels differ a little; it has a test of its own
    plain, counting = train(TINY, data, tmp_path, **job), Planting(monkeypatch)
    assert_same(train(TINY, data, tmp_path, names, plain, counting.callbacks, **job), plain)
    survived, total, samples = 0, counting.count, 10
    for part in range(samples):
        number = rng.randrange(part * total // samples, (part + 1) * total // samples) + 1
        planted = Planting(monkeypatch, number, rng.choice(ERRORS))
        monkeypatch.setattr("tests.nullgpu.dispatch.before_allocating", None)
        try:
            assert_same(train(TINY, data, tmp_path, names, plain, planted.callbacks, **job), plain)
            survived += planted.inside is not None
        except Exception as error:
            assert planted.inside and planted.plain_allocates_too, (number, error, planted.inside)
    assert survived >= samples - 3


def failing_in_a_capture(monkeypatch, error, breaking):
    record = GraphPool.record

    def work():
        try:
            breaking and torch.ones(1, device="cuda").item()
        finally:
            raise error()

    monkeypatch.setattr(GraphPool, "record", lambda self, _: record(self, work))


@pytest.mark.parametrize("breaking", [False, True], ids=["cleanly", "breaking the capture"])
@pytest.mark.parametrize("error", [ERRORS[1], ERRORS[2], lambda: RuntimeError("not permitted")], ids=range(3))
def test_after_an_error_in_a_capture_training_goes_on_at_its_batch(data, tmp_path, monkeypatch, error, breaking):
    if breaking and torch.__version__ < "2.14":
        pytest.skip("this torch may need a new process")
    failing_in_a_capture(monkeypatch, error, breaking)
    plain = train(TINY, data, tmp_path, epochs=1)
    assert_same(ours := train(TINY, data, tmp_path, ALL, plain, epochs=1), plain)
    reason = ours.usage["graph"].reason
    assert "CUDA refused to capture it" in reason if "permitted" in str(error()) else reason == OUT_OF_MEMORY


@pytest.fixture
def capped():
    """A function that leaves this process no more GPU memory than it has, plus some MiB."""

    def cap(more=0):
        total = torch.cuda.get_device_properties(0).total_memory
        torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + (more << 20)) / total)

    gc.collect()
    torch.cuda.empty_cache()
    yield cap
    torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.parametrize("event", ["on_train_batch_end", "on_val_batch_end", "on_fit_epoch_end"])
def test_a_callback_gets_the_memory_that_it_would_have_had_and_runs_once(data, tmp_path, capped, event):
    calls = []

    def hungry(owner):
        calls.append(event)
        if len(calls) == (3 if "train" in event else 1):
            torch.cuda.empty_cache()
            capped()
            pools = (each["total_size"] for each in torch.cuda.memory_snapshot() if any(each["segment_pool_id"]))
            torch.ones(max(pools), dtype=torch.uint8, device="cuda")
            capped(1000)

    job = {"epochs": 2, "val": True, "imgsz": 512, "close_mosaic": 0}
    ours = train(TINY, data, tmp_path, ALL, callbacks={event: hungry}, **job)
    assert len(calls) == (8 if "train" in event else 2) and ours.usage["graph"].reason == OUT_OF_MEMORY
    assert len(ours.steps) == 8 and ours.trainer.batch_size == 4


@pytest.mark.simulated
def test_a_card_that_only_just_fits_plain_training_keeps_its_batch(tmp_path, monkeypatch, capped, capsys):
    monkeypatch.setenv("NULLGPU_NOISE", "1")
    job = {"data": generate(tmp_path / "data", "detect", 56, 8, 160), "imgsz": 160, "epochs": 1}
    capped(simulated_gpu.memory("yolo11n.yaml", tmp_path, (), **job).peak_mib - (torch.cuda.memory_reserved() >> 20))
    simulated_gpu.memory("yolo11n.yaml", tmp_path, EVERY, **job)
    said = capsys.readouterr().err
    assert OUT_OF_MEMORY in said and "image_cache ran for 4 steps" in said, said


@halving
def test_a_batch_that_plain_training_cannot_fit_is_halved_as_there(data, tmp_path, monkeypatch):
    def refusing_four(images, *args, convolve=torch.nn.functional.conv2d):
        if len(images) == 4 and images.requires_grad:
            raise ERRORS[2]()
        return convolve(images, *args)

    monkeypatch.setattr(torch.nn.functional, "conv2d", refusing_four)
    plain = train(TINY, data, tmp_path, epochs=1)
    assert_same(ours := train(TINY, data, tmp_path, ALL, plain, epochs=1), plain)
    assert plain.trainer.batch_size == 2 and ours.usage["optimizer"].ran == 7


def test_with_graphs_a_trial_and_a_stress_test_run_the_last_batch(warm_trials, witness_file, tmp_path):
    measure = warm_trials(generate(tmp_path / "data", "detect", 43, 4, 96), "NotesItsImages", source=str(witness_file))
    for more in ({}, {"purpose": "soak", "process": None}):
        trial = measure(Settings(batch=8, device="0", accelerations=("graph",)), **more)
        assert trial.ok, trial.message
        assert json.loads(witness_file.read_text().splitlines()[-1])["images"] == 3


def tune_to_graphs():
    """Whatever the clock says."""
    from yolotune.tuning.search.stages import Search

    users.tune_and_confirm()
    answer = Search._answer

    def with_graphs(*args):
        found = answer(*args)
        return dataclasses.replace(found, settings=found.settings.but(accelerations=ALL))

    Search._answer = with_graphs


def runs_out_in_a_capture():
    from yolotune.training.run import launcher

    tune_to_graphs()

    run_training = launcher.train_this_rank

    def failing(*args):
        failing_in_a_capture(pytest.MonkeyPatch(), ERRORS[0], False)
        return run_training(*args)

    launcher.train_this_rank = failing


def fails_to_capture():
    def refuse(self, work):
        raise CaptureFailed("CUDA error: operation failed due to a previous error during capture")

    tune_to_graphs()
    GraphPool.record = refuse  # trials, in processes of their own, still record


def test_a_stored_plan_loses_what_its_run_had_no_memory_for(tmp_path):
    folder = users.home(tmp_path / "user")
    job = "data='data/data.yaml', imgsz=64, epochs=1, batch=8, amp=False, plots=False, workers=0, project=os.getcwd()"
    (folder / "train.py").write_text(f"import os\nfrom ultralytics import YOLO\nYOLO('tiny.yaml').train({job})")
    first = forked.yolotune(folder, "run", "--budget", "100s", "train.py", first=runs_out_in_a_capture)
    assert "graph is off" in first.output, first.said
    pinned = yaml.safe_load((folder / "train/yolotune.plan.yaml").read_text())
    second = forked.yolotune(folder, "run", "--budget", "100s", "train.py", first=tune_to_graphs)
    settings = json.loads(next(folder.glob("train*2/yolotune-run.json")).read_text())["settings"]
    assert settings["accelerations"] == pinned["settings"]["accelerations"] and "measured" not in pinned
    assert "graph" not in settings["accelerations"] and "had to go on without graph" in second.output


def test_a_stored_plan_loses_its_graphs_after_a_failed_capture_in_a_run_that_can_resume(tmp_path):
    folder = users.home(tmp_path / "user")
    job = "data='data/data.yaml', imgsz=64, epochs=1, batch=8, amp=False, plots=False, workers=0, project=os.getcwd()"
    (folder / "train.py").write_text(f"import os\nfrom ultralytics import YOLO\nYOLO('tiny.yaml').train({job})")
    ended = forked.yolotune(folder, "run", "--resume", "--budget", "100s", "train.py", first=fails_to_capture, code=1)
    pinned = yaml.safe_load((folder / "train/yolotune.plan.yaml").read_text())["settings"]["accelerations"]
    assert "could not capture" in ended.output and "loss" in pinned and "graph" not in pinned

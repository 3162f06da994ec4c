"""An acceleration is checked against plain Ultralytics, and falls back to it without a trace."""

import copy
import json

import pytest
import torch
from ultralytics import YOLO

import yolotune
from tests import planted
from tests.support import TINY, run, tree
from yolotune import knobs
from yolotune.dataset.demo import generate
from yolotune.domain.protocol import TrialSpec
from yolotune.domain.settings import Settings
from yolotune.domain.trial import Request
from yolotune.inputs.arguments import build_job
from yolotune.training.accelerations import guard
from yolotune.training.trial import verify

pytestmark = pytest.mark.trainer
JOB = {"imgsz": 64, "epochs": 3, "batch": 4, "nbs": 8, "close_mosaic": 1, "device": "cpu", "plots": False, "val": False}
FAULTS = {
    "ScaledGradient": "gradients",
    "DroppedLabel": "batches",
    "FrozenStatistics": "batchnorm",
    "StaleRate": "weights",
}


@pytest.fixture(autouse=True)
def declared(monkeypatch):
    monkeypatch.setattr(knobs, "ACCELERATIONS", knobs.ACCELERATIONS | planted.DECLARED)


def watched():
    """A model, and its weights, statistics, EMA and random state as they are at the end of training."""

    def keep(trainer):
        copy.deepcopy(trainer.model.model)  # which a patch left on it would break
        final[:] = [*trainer.model.state_dict().values(), *trainer.ema.ema.state_dict().values(), torch.get_rng_state()]
        final[:] = [tensor.clone() for tensor in final]

    model, final = YOLO(TINY), []
    model.add_callback("on_train_epoch_end", keep)
    return model, final


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    data = generate(tmp_path_factory.mktemp("data"), "detect", 32, 8, 96)
    for _ in range(2):  # on older releases, a process's first training draws other random numbers than its later ones
        model, final = watched()
        model.train(data=str(data), project=str(data.parent), **JOB)
    return data, final


@pytest.mark.parametrize(
    ("names", "said"),
    [
        (
            ["Harmless", "RaisesInForward"],
            "Harmless ran for 24 steps and fell back for 0; RaisesInForward ran for 9 steps",
        ),
        (
            ["Harmless", "RaisesInBackward"],
            "Harmless ran for 24 steps and fell back for 0; RaisesInBackward ran for 9 ",
        ),
        (
            ["RaisesInOptimizer"],
            "RaisesInOptimizer is off, and plain Ultralytics does its work: it raised RuntimeError",
        ),
        (["RaisesInPreprocessing"], "ran for 9 steps and fell back for 15"),
        (["ScaledGradient", "Unavailable", "CannotInstall"], "ScaledGradient ran for 0 steps and fell back for 24"),
    ],
)
def test_one_that_fails_leaves_a_finished_run_equal_to_plain_training(plan, plain, tmp_path, capsys, names, said):
    (data, expected), (model, final) = plain, watched()
    yolotune.train(plan(train=JOB | {"data": str(data)}, accelerations=names), model)
    assert all(map(torch.equal, final, expected)) and len(final) == len(expected)
    printed = capsys.readouterr().err
    assert said in printed and printed.count(" is off") == len(set(names) - {"Harmless"})
    assert (tmp_path / "runs/a/weights/best.pt").exists()


def test_a_layer_that_cannot_take_channels_last_trains_without_it(plan, plain, capsys):
    def flatten_later(trainer):
        if trainer.epoch == 1:
            trainer.model.model[1].register_forward_hook(lambda module, given, out: out.view(-1).view(out.shape))

    model = YOLO(TINY)
    model.add_callback("on_train_epoch_start", flatten_later)
    yolotune.train(plan(channels_last=True, amp="bf16"), model)
    assert "bf16 ran for 4 steps and fell back for 0; channels_last ran for 2 steps" in capsys.readouterr().err


def test_the_ema_follows_weights_whose_layout_has_changed(plan):
    def note(trainer):
        seen.append([each.model[1].conv.weight.detach().clone() for each in (trainer.model, trainer.ema.ema)])

    model, seen = YOLO(TINY), []
    model.add_callback("on_train_start", note)
    model.add_callback("on_train_epoch_end", note)
    yolotune.train(plan(train={"nbs": 16, "warmup_epochs": 0}, channels_last=True), model)
    (start, _), (weights, average) = seen[0], seen[-1]
    assert (average - weights).norm() < 0.1 * (start - weights).norm()


def test_an_error_that_plain_training_has_too_is_not_hidden(plan):
    def fail(*args):
        raise ZeroDivisionError

    model = YOLO(TINY)
    model.add_callback("on_train_epoch_start", lambda trainer: trainer.model.model[1].register_forward_hook(fail))
    with pytest.raises(ZeroDivisionError):
        yolotune.train(plan(channels_last=True), model)


def verified(data, folder, model=TINY, **settings):
    job = build_job(data, {"model": model, "imgsz": 64, "nbs": 8})
    spec = TrialSpec(Request(Settings(batch=4, **settings), False), job, 32, 8)
    return {check.name: check for check in verify.verify(spec, folder, lambda: None)}


@pytest.mark.parametrize("model", [TINY, "yolo11n.yaml"])
def test_verify_catches_each_planted_fault_and_clears_the_rest(own_data, tmp_path, model):
    checks = verified(own_data, tmp_path, model, accelerations=(*FAULTS, "Harmless", "Unavailable"), channels_last=True)
    assert checks.pop("DroppedLabel").passed and checks["batches"].status == "differs"  # no made-up step has labels
    for name, quantity in (each for each in FAULTS.items() if each[0] in checks):
        assert checks[name].status == "differs" and quantity in checks[name].reason
    assert [checks[name].status for name in ("Harmless", "Unavailable", "channels_last")] == [
        "equal",
        "unavailable",
        "close",
    ]


@pytest.mark.parametrize(("name", "quantity"), FAULTS.items())
def test_the_whole_training_is_compared_too(own_data, tmp_path, monkeypatch, name, quantity):
    """Here the check at the start has missed the fault."""
    monkeypatch.setattr(guard, "checked", lambda trainer, kinds: {name: guard.Check(name, "equal")})
    assert verified(own_data, tmp_path, accelerations=(name,), channels_last=None)[quantity].status == "differs"


def test_the_command_passes_a_sound_plan_and_touches_nothing(plan, own_data, tmp_path):
    file = plan(amp="bf16", channels_last=True, threads=2, workers=1, ranks=2, allocator="glibc", staged=True)
    before = tree(own_data.parent)
    printed = json.loads(run("verify", file, "batch=8", "--json", cwd=tmp_path).stdout)
    checks = {check["name"]: check for check in printed["checks"]}
    assert checks.keys() == {
        "batches",
        "losses",
        "gradients",
        "batchnorm",
        "weights",
        "averages",
        "metrics",
        "bf16",
        "channels_last",
    }
    assert checks.pop("batches")["status"] == "equal" and "ranks=2, staged=True" in printed["notes"][-1]
    assert checks.pop("metrics")["status"] in {"equal", "close"}
    assert all(0 < check["deviation"] <= check["tolerance"] and check["status"] == "close" for check in checks.values())
    assert tree(own_data.parent) == before and not (tmp_path / "runs").exists()


def test_the_command_exits_1_when_a_trainer_goes_wrong_under_the_plan(plan, tmp_path):
    done = run("verify", plan("WrongInChannelsLast", channels_last=True), cwd=tmp_path, code=1)
    assert "does not train as plain Ultralytics does: gradients" in done.stderr and "differs" in done.stdout


def test_a_stress_test_checks_them_and_a_timing_counts_them(run_trial):
    settings = Settings(batch=8, amp="bf16", channels_last=True)
    timing, stress_test = run_trial(settings), run_trial(settings, purpose="soak")
    assert [(use.name, use.ran >= timing.steps, use.check) for use in timing.accelerations] == [
        ("bf16", True, None),
        ("channels_last", True, None),
    ]
    assert [use.check.status for use in stress_test.accelerations] == ["close", "close"] and stress_test.check_seconds

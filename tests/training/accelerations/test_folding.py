"""Validation gives the same metrics with BatchNorm folded, and without the loss that it does not report."""

import pytest
from ultralytics import YOLO

from tests.support import TINY, needs_model
from tests.whole_runs import apart, train
from yolotune.dataset.demo import generate
from yolotune.training.accelerations import folding
from yolotune.training.compat import validation

JOB = {"epochs": 2, "val": True, "check": True}
pytestmark = pytest.mark.trainer


@pytest.mark.parametrize("wrong", [False, True])
def test_folding_changes_no_weight_and_only_rounds_the_metrics(own_data, tmp_path, monkeypatch, trained_before, wrong):
    if wrong:
        monkeypatch.setattr(folding, "_folded", lambda block: (block.conv.weight, block.bn.bias))
    theirs, ours = train(TINY, own_data, tmp_path, **JOB), train(TINY, own_data, tmp_path, ["folding"], **JOB)
    assert not any(apart(ours, theirs).values())
    assert ours.trainer.metrics == pytest.approx(theirs.trainer.metrics, rel=0 if wrong else 1e-4)
    assert (ours.usage["folding"].check.status, ours.usage["folding"].ran) == (
        ("differs", 0) if wrong else ("close", 2)
    )
    assert YOLO(ours.trainer.last).predict(own_data.parent / "images/val", imgsz=64)


def test_a_layer_with_a_hook_is_not_folded(own_data, tmp_path):
    seen = []

    def watch(trainer):
        trainer.hook = trainer.ema.ema.model[0].bn.register_forward_hook(lambda *_: seen.append(1))

    callbacks = {"on_train_epoch_end": watch, "on_val_end": lambda _: model.trainer.hook.remove()}
    model = YOLO(TINY)
    assert train(model, own_data, tmp_path, ["folding"], callbacks=callbacks, **JOB).usage["folding"].ran
    assert len(seen) == 2


@pytest.mark.parametrize("wrong", [False, True])
def test_the_unreported_loss_is_skipped(tmp_path, monkeypatch, trained_before, wrong):
    needs_model("yolo26n")
    if wrong:  # as if a release reported the other head's loss
        unreported = validation.unreported_loss
        monkeypatch.setattr(
            validation, "unreported_loss", lambda trainer: unreported(trainer) and trainer.ema.ema.criterion.one2one
        )
    data, model, calls = generate(tmp_path / "data", "detect", 4, 36, 96), YOLO("yolo26n.yaml"), []

    def count(validator):
        if validator.batch_i == 0:  # which has made the loss
            assigner = model.trainer.ema.ema.criterion.one2many.assigner
            validator.hook = assigner.register_forward_hook(lambda *_: calls.append(1))

    job = JOB | {"epochs": 1, "batch": 2}
    callbacks = {"on_val_batch_end": count, "on_val_end": lambda validator: validator.hook.remove()}
    ours = train(model, data, tmp_path, ["validation"], callbacks=callbacks, **job)
    assert ours.trainer.metrics == train("yolo26n.yaml", data, tmp_path, **job).trainer.metrics
    assert len(calls) == (9 if wrong else 3)  # in eight later batches, of which an audited one computes it

"""The fixed-shape loss gives the installed one's assignments, values and gradients, or steps aside."""

import functools
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from ultralytics import YOLO, __version__
from ultralytics.cfg import get_cfg
from ultralytics.utils import loss as installed

from tests.support import TINY, needs_model
from yolotune.training.accelerations import Unavailable
from yolotune.training.accelerations.loss import Loss, self_check
from yolotune.training.accelerations.loss.grid import Grid
from yolotune.training.accelerations.loss.labels import MASK_ROWS, Capacity
from yolotune.training.compat import losses

pytestmark = pytest.mark.trainer
HEIGHT, WIDTH = 64, 96
MODELS = [f"yolo{number}n{task}.yaml" for task in ("", "-seg", "-pose", "-obb") for number in (11, 26)]
NEWEST = tuple(map(int, __version__.split(".")[:3])) >= (8, 4, 190)


@functools.cache
def network_of(model, classes=3, points=(5, 3)):
    needs_model(model)
    stock = YOLO(model).model
    torch.manual_seed(0)
    more = {"data_kpt_shape": points} if "pose" in model else {}
    network = type(stock)(model, nc=classes, verbose=False, **more).train()
    return network, network(torch.rand(2, 3, HEIGHT, WIDTH))


def known(model, classes=3, points=(5, 3), weighted=False, overlap=True, mask_ratio=4):
    """A new loss of that model, predictions like its own, and the rule for tiny boxes that the probe finds."""
    network, like = network_of(model, classes, points)
    network.args = get_cfg(overrides={"overlap_mask": overlap})
    network.class_weights = torch.linspace(0.5, 2, classes) if weighted else None
    stock = network.init_criterion()
    assert losses.why_unknown(stock) is None
    criterion, masks = losses.Criterion(stock), torch.zeros(1, HEIGHT // mask_ratio, WIDTH // mask_ratio).byte()
    predicted = criterion.predicted(like)
    grid = predicted and Grid(predicted[0].levels, criterion.strides, predicted[0].tensors["scores"])
    try:
        tiny = predicted and self_check.tiny_box_rule(criterion, like, {"masks": masks}, grid)
    except IndexError:
        assert not NEWEST and points[1] == 2
        pytest.skip("this release's own loss fails for keypoints without visibility")
    if not tiny:
        assert not NEWEST and criterion.task != "detect"
        pytest.skip("this release computes something else, and the loss steps aside")
    return criterion, like, {"masks": masks}, tiny


def labels(criterion, like, counts, rng):
    """Boxes of every size, some of them the same, some on anchors' lines, and some reaching out of the image."""
    count, columns = sum(counts), 5 if criterion.task == "obb" else 4
    boxes = rng.uniform(0.05, 0.95, (count, columns))
    boxes[:, 2:4] = np.exp(rng.uniform(np.log(0.01), 0, (count, 2)))
    snapped = rng.random(count) < 0.3
    boxes[snapped, :4] = np.ceil(boxes[snapped, :4] * ([WIDTH / 4, HEIGHT / 4] * 2)) / ([WIDTH / 4, HEIGHT / 4] * 2)
    boxes[snapped, 4:] = 0
    for row in np.flatnonzero(rng.random(count) < 0.25):
        boxes[row] = boxes[row - 1]
    return self_check.labelled(criterion, like, np.repeat(np.arange(len(counts)), counts), boxes, len(counts), rng)


def flattened(predictions):
    """Every anchor predicts the same, so that scores tie."""
    with torch.no_grad():
        for tensor in torch.utils._pytree.tree_leaves(predictions):
            tensor.copy_(tensor.flatten(2)[..., :1].expand_as(tensor.flatten(2)).reshape(tensor.shape).clone())


@pytest.fixture
def ties_stay_ties(monkeypatch):
    """On a CPU these round a tensor's last few values differently from the rest, which breaks ties by their place."""
    for name in ("pow", "sigmoid"):
        plain = getattr(torch.Tensor, name)
        monkeypatch.setattr(torch.Tensor, name, lambda x, *args, plain=plain: plain(x.double(), *args).to(x.dtype))


def assert_same(criterion, tiny, predictions, batch, spare=(0, 0), tolerance=1e-4):
    seen = []
    hooks = [b.assigner.register_forward_hook(lambda m, given, out: seen.append(out)) for b in criterion.branches]
    theirs = self_check.outcome(criterion, predictions, *criterion.stock(predictions, dict(batch)))
    for hook in hooks:
        hook.remove()
    whole = self_check.ours(criterion, tiny, predictions, batch)
    if not whole.needs.rows:  # every rotated box is too thin, and such a batch is left to Ultralytics
        assert criterion.task == "obb"
        return
    capacity = Capacity(whole.needs.rows + MASK_ROWS * spare[0], whole.needs.pairs + spare[1])
    inputs = whole.inputs(capacity)
    ours = self_check.outcome(criterion, predictions, *whole.run(*inputs))
    first_rows = torch.tensor(whole._labels.table(capacity.rows)[:, 1]).long()
    for assigned, (_, _, scores, taken, label) in zip(whole.seen[1:], seen, strict=True):
        assert torch.equal(assigned.owner >= 0, taken.bool())
        assert torch.equal((assigned.owner - first_rows[assigned.owner])[taken.bool()], label[taken.bool()])
        assert torch.allclose(assigned.weight, scores.sum(-1), rtol=10 * tolerance, atol=1e-7)
    assert self_check.deviation(ours, theirs) < tolerance


@pytest.mark.parametrize("model", [*MODELS, "yolov10n.yaml"])
@pytest.mark.parametrize(
    "kind",
    [{}, {"classes": 1, "points": (17, 3), "overlap": False}, {"weighted": True, "points": (4, 2), "mask_ratio": 2}],
    ids=["usual", "one class", "class weights"],
)
def test_assignments_are_the_same_and_gradients_equal_to_rounding(model, kind, ties_stay_ties):
    criterion, like, maps, tiny = known(model, **kind)

    @settings(max_examples=20)
    @given(
        st.lists(st.integers(0, 9), min_size=1, max_size=3).filter(any),
        st.integers(0, 2**16),
        st.booleans(),
        st.tuples(st.integers(0, 3), st.integers(0, 500)),
    )
    def holds(counts, seed, ties, spare):
        rng = np.random.default_rng(seed)
        predictions = self_check.random_like(like, len(counts), criterion.first.reg_max, rng)
        if ties:
            flattened(predictions)
        assert_same(criterion, tiny, predictions, labels(criterion, maps, counts, rng), spare)

    holds()


@pytest.mark.parametrize("model", MODELS)
def test_it_survives_nan(model):
    (criterion, like, maps, tiny), rng = known(model), np.random.default_rng(0)
    predictions = torch.utils._pytree.tree_map(lambda t: t * torch.nan, self_check.random_like(like, 2, 1, rng))
    whole = self_check.ours(criterion, tiny, predictions, labels(criterion, maps, [3, 4], rng))
    results = self_check.outcome(criterion, predictions, *whole.run(*whole.inputs(whole.needs)))
    assert results[2].isnan() or results[1].isnan()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def accelerator(model=TINY):
    network = YOLO(model).model.train()
    network.args = get_cfg()
    return Loss(SimpleNamespace(model=network, device=torch.device("cpu"), batch_size=2)), network


def batch_of(count):
    boxes = {"bboxes": torch.rand(count, 4) / 2 + 0.2, "cls": torch.zeros(count, 1), "batch_idx": torch.zeros(count)}
    return boxes | {"img": torch.rand(2, 3, 128, 128)}


@pytest.mark.parametrize("change", [{}, {"batch_idx": torch.tensor([1.0, 0, 1])}], ids=["no labels", "out of order"])
def test_unusual_labels_are_left_to_ultralytics(change):
    (ours, network), batch = accelerator(), batch_of(3 * len(change)) | change
    assert (
        torch.equal(ours.loss(ours.trainer, network.loss, batch)[0], network.loss(batch)[0])
        and ours.fallback_reason is not None
    )
    assert (
        torch.allclose(ours.loss(ours.trainer, None, batch := batch_of(3))[0], network.loss(batch)[0])
        and ours.fallback_reason is None
    )


class Focal(installed.v8DetectionLoss):
    pass


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda network, patch: setattr(network, "criterion", Focal(network)), "it is Focal"),
        (lambda network, patch: patch.setattr(installed, "bbox_iou", lambda *a, **k: 0), "loss.bbox_iou is not"),
        (lambda network, patch: patch.setattr(installed.BboxLoss, "forward", lambda *a: 0), "BboxLoss.forward is not"),
        (lambda network, patch: setattr(network.criterion, "bce", installed.FocalLoss()), "FocalLoss has the attr"),
        (lambda network, patch: setattr(network.criterion.bce, "pos_weight", torch.ones(80)), "has weights"),
        (lambda network, patch: setattr(network.criterion, "nwd_ratio", 0.5), "the attribute nwd_ratio"),
    ],
)
def test_it_steps_aside_for_a_users_loss_at_the_start_and_later(monkeypatch, change, said):
    ours, network = accelerator()
    assert ours.unavailable() is None and not hasattr(network, "criterion")
    ours.loss(ours.trainer, None, batch_of(3))
    change(network, monkeypatch)
    if "is not" in said:  # which the guard asks before each step
        assert said in ours.dependencies.reason()
        return
    assert ours.loss(ours.trainer, lambda *given: "plain", batch_of(3)) == "plain"
    with pytest.raises(Unavailable, match=said):
        ours.after_callbacks(ours.trainer, "on_train_batch_end")


def test_it_steps_aside_for_a_release_with_another_formula(monkeypatch):
    """Such code is upstream, so only its results show it."""
    (ours, _), forward = accelerator(), installed.BboxLoss.forward
    monkeypatch.setattr(installed.BboxLoss, "forward", lambda *given: tuple(1.1 * each for each in forward(*given)))
    monkeypatch.setattr(ours.dependencies, "reason", lambda: None)
    assert ours.unavailable() is None
    assert ours.loss(ours.trainer, lambda *given: "plain", batch_of(3)) == "plain"
    with pytest.raises(Unavailable, match="computes something else"):
        ours.after_callbacks(ours.trainer, "on_train_batch_end")


@pytest.mark.parametrize("seed", [0, 18, 33])  # the last two have boxes that releases widen differently
def test_a_changed_assigner_is_followed(seed):
    torch.manual_seed(seed)
    (ours, network), batch = accelerator(), batch_of(3)
    before = ours.loss(ours.trainer, None, batch)[0]
    network.criterion.assigner.topk = network.criterion.assigner.topk2 = 2
    after = ours.loss(ours.trainer, None, batch)[0]
    assert torch.allclose(after, network.loss(batch)[0]) and not torch.allclose(after, before)

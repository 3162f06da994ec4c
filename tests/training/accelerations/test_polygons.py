"""Polygons are resampled, warped and drawn to the same bits as in plain Ultralytics."""

import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from ultralytics.cfg import get_cfg
from ultralytics.data import augment

from tests.loading import dataset, epochs, textured
from tests.support import tiny
from tests.whole_runs import apart, train
from yolotune.training.accelerations import Unavailable, polygons
from yolotune.training.accelerations.checks.compare import identical
from yolotune.training.compat import polygons as plain


def outline(rng, corners):
    angles = np.sort(rng.uniform(0, 2 * np.pi, corners))
    points = rng.uniform(0, 1, 2) + rng.uniform(0.02, 0.5, (corners, 1)) * np.stack([np.cos(angles), np.sin(angles)], 1)
    return points.clip(0, 1).astype(np.float32)


@pytest.fixture(scope="module")
def outlines(tmp_path_factory):
    """Concave polygons that reach the border. One has more corners than Ultralytics resamples to."""
    data, rng = textured(tmp_path_factory.mktemp("outlines"), "segment"), np.random.default_rng(0)
    for number, file in enumerate(sorted(data.parent.glob("labels/*/*.txt"))):
        counts = [1200] if number == 3 else rng.integers(3, 40, number % 5)
        file.write_text("".join(f"1 {' '.join(map(str, outline(rng, count).ravel()))}\n" for count in counts))
    return data


@pytest.mark.parametrize(
    "task, args",
    [
        ("detect", {}),
        ("segment", {}),
        ("segment", {"overlap_mask": False, "mask_ratio": 2, "degrees": 40, "shear": 10, "perspective": 0.001}),
        ("segment", {"copy_paste": 0.5, "mixup": 0.5, "cutmix": 0.5, "mask_ratio": 3}),
        ("segment", {"mode": "val", "rect": True, "batch": 4, "mask_ratio": 1}),
        ("obb", {"degrees": 90}),
    ],
)
def test_batches_are_identical(outlines, task, args):
    ours, theirs = dataset(outlines, "polygons", task=task, **args), dataset(outlines, task=task, **args)
    for _ in range(2):
        assert identical(epochs(ours, 2), epochs(theirs, 2))
        for each in (ours, theirs):
            each.close_mosaic(get_cfg(overrides=args))
    assert ours._yolotune_shortcuts.in_use  # so no shortcut has raised and been left out
    assert identical(epochs(pickle.loads(pickle.dumps(ours))), epochs(theirs))


@given(st.integers(0, 2**32), st.integers(3, 130), st.sampled_from([1, 2, 4, 8]))
def test_any_polygon_is_resampled_and_drawn_the_same(seed, corners, ratio):
    rng = np.random.default_rng(seed)
    shapes = [outline(rng, count) for count in (corners, 99, 100)]
    assert identical(polygons._resampled(shapes, 100), plain.resampled(shapes, 100))
    anywhere = [(shapes[0] * (96, 64) * rng.uniform(0.01, 1.5) + rng.integers(-30, 30)).ravel()]
    assert identical(polygons._drawn((64, 96), anywhere, 1, ratio), plain.mask_of((64, 96), anywhere, 1, ratio))


@pytest.mark.trainer
@pytest.mark.parametrize("fault", [None, "_resampled", "_drawn", *["_warped"] * plain._WARPS_TO_A_SIZE])
def test_training_is_the_same_even_where_a_shortcut_is_wrong(outlines, tmp_path, monkeypatch, trained_before, fault):
    if fault:
        sound = getattr(polygons, fault)
        monkeypatch.setattr(polygons, fault, lambda *args: np.array(sound(*args)) + 1)
    job = {"epochs": 2, "check": True, "settings": {"workers": 1}}
    theirs = train(model := tiny("segment", tmp_path), outlines, tmp_path, **job)
    ours = train(model, outlines, tmp_path, ["polygons"], **job)
    assert not any(apart(ours, theirs).values())
    assert (ours.usage["polygons"].check.status, ours.usage["polygons"].ran) == (
        ("differs", 0) if fault else ("equal", 12)
    )


def test_a_patch_of_the_users_turns_it_off(outlines, monkeypatch):
    monkeypatch.setattr(augment, "polygons2masks_overlap", lambda *args, **options: None)
    with pytest.raises(Unavailable, match="polygons2masks_overlap"):
        dataset(outlines, "polygons", task="segment")

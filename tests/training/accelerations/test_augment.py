"""Augmentation on the device gives Ultralytics' labels and random draws, and its pixels to within a level."""

import pickle
import random
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from ultralytics.data import augment

import yolotune
from benchmarks.operators import waits
from tests.loading import dataset, epochs, renderer, textured
from tests.support import ROOT, TINY, tiny
from tests.whole_runs import train
from yolotune.inputs import features
from yolotune.training.accelerations import augment as acceleration
from yolotune.training.accelerations.augment import drawing
from yolotune.training.accelerations.augment.batch import Unrendered
from yolotune.training.accelerations.checks import compare
from yolotune.training.compat import decoding, state, transforms

pytestmark = [pytest.mark.trainer, pytest.mark.usefixtures("trained_before")]
SEPARATE = "separate_pixels" in features.names()
needs_the_split = pytest.mark.skipif(not SEPARATE, reason="this release does not keep pixels apart from labels")
WILD = {"degrees": 45, "shear": 10, "perspective": 0.001, "flipud": 0.5, "bgr": 0.5, "scale": 0.9, "translate": 0.4}
STILL = {"mosaic": 0, "scale": 0, "translate": 0}
MIXED = {"mixup": 0.3, "cutmix": 0.3, "copy_paste": 0.3, "mosaic": 0.7}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    made = {}
    return lambda task="detect": made.get(task) or made.setdefault(task, textured(tmp_path_factory.mktemp(task), task))


def assert_matches(ours, plain, device=None, **options):
    """Returns our batches' images as the workers left them."""
    (batches, draws), (expected, plain_draws) = epochs(ours, **options), epochs(plain, **options)
    images, pixels = ([batch.pop("img") for batch in side] for side in (batches, expected))
    assert compare.identical([batches, draws], [expected, plain_draws])
    rendered = [(device or renderer())._rendered(each) for each in images]
    assert all(each.dtype == torch.uint8 and each.is_contiguous() for each in rendered)
    assert (check := compare.pixels(rendered, pixels)).passed, check.reason
    assert compare.identical([each[:] for each in images], pixels)  # the way back is exact
    return images


@needs_the_split
@pytest.mark.parametrize("args", [{}, {"mosaic": 0}, {"rect": True, "batch": 4}, STILL, WILD, MIXED], ids=str)
@pytest.mark.parametrize("task", ["detect", "segment", "pose", "obb"])
def test_labels_and_draws_are_the_same_and_pixels_within_a_level(data, task, args):
    ours, plain = (dataset(data(task), *names, task=task, **args) for names in (("augment", "image_cache"), ()))
    assert all(isinstance(each, Unrendered) for each in assert_matches(ours, plain, count=2))


@needs_the_split
@settings(max_examples=15, phases=[Phase.generate])
@given(
    st.fixed_dictionaries(
        {name: st.just(0.0) | st.floats(0, most) for name, most in WILD.items()}
        | dict.fromkeys(("hsv_h", "hsv_s", "hsv_v", "mosaic", "mixup"), st.just(0.0) | st.floats(0, 1))
        | {"degrees": st.floats(0, 180), "imgsz": st.sampled_from([64, 96, 160])}
    ),
    st.integers(0, 99),
)
def test_any_settings_match(data, args, seed):
    assert_matches(dataset(data(), "augment", **args), dataset(data(), **args), seed=seed)


@needs_the_split
def test_grey_images_and_a_horizon_in_the_picture(data, tmp_path):
    (grey := tmp_path / "grey.yaml").write_text(f"{data().read_text()}\nchannels: 1\npath: {data().parent}")
    assert assert_matches(dataset(grey, "augment"), dataset(grey))[0].shape[1] == 1
    assert_matches(dataset(data(), "augment", perspective=0.02), dataset(data(), perspective=0.02))


class Scribble:
    """A user's transform that draws a random number, and writes to the image that it is given."""

    def __call__(self, labels):
        if random.random() < 0.5:
            labels["img"][:2, :2] = 7
        return labels


@needs_the_split
@pytest.mark.parametrize("place", [0, 1, 5, 7, 8])
def test_a_users_transform_gets_real_pixels_wherever_it_stands(data, place):
    ours, plain = dataset(data(), "augment", "image_cache"), dataset(data())
    for each in (ours, plain):
        each.transforms.insert(place, Scribble())
    assert all(isinstance(each, Unrendered) == (place < 8) for each in assert_matches(ours, plain, count=2))


@needs_the_split
def test_a_patched_transform_is_the_users(data, monkeypatch):
    ours, plain = dataset(data(), "augment"), dataset(data())
    monkeypatch.setattr(augment.RandomHSV, "apply_image", lambda self, labels, _: labels | {"img": 255 - labels["img"]})
    assert_matches(ours, plain)
    assert torch.is_tensor(ours[0]["img"])


ALBUMENTATIONS = """
import pathlib, sys, torch, albumentations as A
from tests.loading import dataset
from tests.training.accelerations.test_augment import assert_matches
from yolotune.training.compat import samples
torch.manual_seed(0)
some = lambda: [A.Blur(p=0.1), A.RandomBrightnessContrast(brightness_by_max=False, p=0.2)]
for chosen, least, most in ((lambda: None, 0.85, 1), (some, 0.5, 0.9), (lambda: [A.Rotate(p=0.3)], 0, 0)):
    ours, plain = (dataset(sys.argv[1], *names, augmentations=chosen()) for names in (["augment"], []))
    samples.batches(torch.utils.data.DataLoader(ours, 4, collate_fn=ours.collate_fn), 2, 4)  # as the check does
    warped = [recipe.matrix is not None for each in assert_matches(ours, plain, count=4) for recipe in each.recipes]
    assert least <= sum(warped) / len(warped) <= most, sum(warped)
"""


@needs_the_split
def test_only_the_samples_that_albumentations_changes_take_the_plain_path(data, monkeypatch):
    if not (folder := ROOT / ".versions" / "albumentations").is_dir():
        pytest.skip("`.ci/run` installs Albumentations beside the environment")
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=":")
    done = subprocess.run([sys.executable, "-c", ALBUMENTATIONS, data()], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]


@needs_the_split
@pytest.mark.gpu
def test_a_batch_travels_without_the_packs_pixels_and_renders_without_a_wait(data):
    ours = dataset(data(), "augment", "image_cache")
    decoding.loading_of(ours).fill(1.0)
    images = epochs(ours, batch=12)[0][0]["img"]
    sent = pickle.dumps(images)
    assert len(sent) < images.plain.numel() / 3 and not len(images.flat)
    arrived, device = (
        pickle.loads(sent).pin_memory(),
        acceleration.Augment(SimpleNamespace(device=torch.device("cuda"))),
    )
    with waits() as counted:
        rendered = device._rendered(arrived)
    assert compare.pixels([rendered.cpu()], [images.plain]).passed and rendered.is_cuda and not counted


def made_before_the_start(workers):
    """The most batches that workers make plainly, on a release that starts them before any acceleration is on."""
    return 4 * workers * features.starts_workers_at_once()


def seeing(model, data, folder, *accelerations, settings=None, **args):
    """A real run's batches as the network got them, and its random state at the end."""
    seen = []

    def watch(trainer):
        plain = trainer.preprocess_batch
        trainer.preprocess_batch = lambda batch: seen.append(done := plain(batch)) or done

    with state.draws_undone() as draws:
        callbacks = {"on_train_start": watch} | args.pop("callbacks", {})
        run = train(model, data, folder, accelerations, None, callbacks, True, settings, **{"epochs": 2} | args)
    return run, [255 * batch.pop("img") for batch in seen], [seen, draws]


@needs_the_split
@pytest.mark.parametrize(("task", "workers", "start"), [("detect", 0, ""), ("segment", 2, "fork"), ("obb", 1, "spawn")])
def test_a_real_run_sees_the_same_batches(data, tmp_path, monkeypatch, task, workers, start):
    job = tiny(task, tmp_path), data(task), tmp_path
    more = {"settings": {"workers": workers, "val_workers": 0}, "batch": 2, "close_mosaic": int(start != "spawn")}
    _, plain_images, plain = seeing(*job, **more)
    monkeypatch.setenv("YOLOTUNE_START_METHOD", start)
    run, images, ours = seeing(*job, "augment", "image_cache", **more)
    assert compare.identical(ours, plain) and compare.pixels(images, plain_images).passed
    early = made_before_the_start(workers)
    assert run.usage["augment"].ran >= 24 - early and run.usage["image_cache"].ran == 24


@needs_the_split
def test_batches_that_were_on_their_way_survive_a_fault_on_the_device(data, tmp_path, monkeypatch):
    def run_out(*args):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    job, more = (TINY, data(), tmp_path), {"settings": {"workers": 1, "val_workers": 0}, "close_mosaic": 0}
    _, plain_images, plain = seeing(*job, **more)
    later = {"on_train_epoch_end": lambda trainer: monkeypatch.setattr(acceleration, "render_batch", run_out)}
    run, images, ours = seeing(*job, "augment", "image_cache", callbacks=later, **more)
    assert compare.identical([ours, images[6:]], [plain, plain_images[6:]])
    assert 6 - made_before_the_start(1) <= run.usage["augment"].ran == 12 - run.usage["augment"].fell_back <= 6
    assert "memory ran out" in run.said[0]
    assert torch.is_tensor(run.trainer.train_loader.dataset.__getitems__([0])[0]["img"])


@needs_the_split
@pytest.mark.parametrize("fault", ["rounding", "draw"])
def test_the_check_finds_a_bias_and_a_stray_draw(data, tmp_path, monkeypatch, fault):
    if fault == "rounding":
        monkeypatch.setattr(drawing, "_added_before_truncating", lambda width: np.full(width, 0.9))
    else:
        stray = lambda *args: (np.random.random(), transforms._flip(*args))[1]  # noqa: E731
        monkeypatch.setitem(transforms._IN_PLACE_OF_APPLY_IMAGE, augment.RandomFlip, stray)
    use = train(TINY, data(), tmp_path, ["augment"], check=True, epochs=1, close_mosaic=0).usage["augment"]
    assert (use.check.status, use.ran) == ("differs", 0) and ("bias" if fault == "rounding" else "draws") in use.reason


def test_where_it_cannot_run_it_says_why(data, shapes, tmp_path):
    job = ("yolo11n-cls.yaml", shapes("classify")) if SEPARATE else (TINY, data())
    run = train(*job, tmp_path, ["augment"], check=True, epochs=1, batch=32)
    assert run.usage["augment"].check.status == "unavailable"
    assert ("in its own way" if SEPARATE else "A newer one does") in run.said[0]


@needs_the_split
def test_verify_compares_the_pixels_apart_and_the_rest_exactly(plan, data):
    names = ["augment", "image_cache", "validation", "checkpoint"]
    checks = yolotune.verify(plan(train={"data": str(data()), "batch": 4}, accelerations=names)).checks
    statuses = {check.name: check.status for check in checks}
    assert {name: statuses.pop(name) for name in ("pixels", "augment")} == {"pixels": "close", "augment": "close"}
    assert set(statuses.values()) == {"equal"} and statuses.keys() > {*names[1:], "batches", "gradients", "metrics"}

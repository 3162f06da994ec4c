"""Classification samples take the same draws, and reach the network as the same floats."""

import copy
import pickle
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.transforms import v2
from ultralytics.cfg import get_cfg
from ultralytics.data.dataset import ClassificationDataset

from tests.support import tiny
from tests.whole_runs import apart, train
from yolotune.dataset.demo import generate
from yolotune.inputs import features
from yolotune.training.accelerations import classification
from yolotune.training.accelerations.checks import compare
from yolotune.training.accelerations.classification.byte_images import ByteImages
from yolotune.training.accelerations.image_cache import ImageCache
from yolotune.training.compat import state
from yolotune.training.seams import Overlay

pytestmark = pytest.mark.skipif("reads_by_a_method" not in features.names(), reason="this release is too old")


@pytest.fixture
def folder(tmp_path):
    data, rng = generate(tmp_path / "data", "classify", 24, 12, 96), np.random.default_rng(0)
    for file in sorted(data.glob("*/*/*.jpg")):
        noise = Image.fromarray(rng.integers(0, 256, (20, 20, 3), np.uint8))
        noise.resize(tuple(rng.integers(40, 300, 2)), Image.BICUBIC).save(file)
    return data


def dataset(folder, mode="train", ours=True, **args):
    built = ClassificationDataset(folder / mode, get_cfg(overrides={"imgsz": 64} | args), mode == "train")
    for kind in (classification.Classification, *[ImageCache] * ("cache" not in args)) if ours else ():
        if switch := kind.attach(built, mode):
            switch.turn(True)
    return built


def epoch(built, workers=0):
    with state.draws_undone() as reached:
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        batches = list(DataLoader(built, 6, num_workers=workers, collate_fn=getattr(built, "collate_fn", None)))
    return [each["img"].to(torch.device("cpu")) for each in batches], [each["cls"] for each in batches], reached


@pytest.mark.parametrize(
    "args", [{}, {"cache": "ram"}, {"auto_augment": None, "flipud": 0.5}, {"auto_augment": "autoaugment"}]
)
def test_batches_are_identical(folder, args):
    ours, theirs = dataset(folder, **args), dataset(folder, ours=False, **args)
    for workers in (0, 2):  # the second reads from the pack
        assert compare.identical(epoch(ours, workers), epoch(theirs, workers))
    assert all(each.is_contiguous() for each in epoch(ours)[0]) and ours._yolotune_shortcuts.in_use


def test_a_validation_crop_is_made_once_until_its_image_changes(folder, monkeypatch):
    theirs = dataset(folder, "val", ours=False)
    assert compare.identical(epoch(dataset(folder, "val")), epoch(theirs))
    changed = theirs.samples[-1][0]
    Image.new("RGB", (70, 90), "red").save(changed)
    ours, read, sound = dataset(folder, "val"), [], ClassificationDataset.imread
    wanted = epoch(theirs)
    monkeypatch.setattr(ClassificationDataset, "imread", staticmethod(lambda f: read.append(f) or sound(f)))
    assert compare.identical(epoch(ours), wanted)
    assert read == [*(each[0] for each in ours.samples[:3]), changed]  # three audits


@pytest.mark.parametrize(
    "place, step",
    [
        (-2, transforms.Normalize([0.4, 0.5, 0.6], [1, 1, 1])),
        (-2, transforms.Normalize(0.5, 0.5)),
        (-2, transforms.Normalize(0, 1)),
        (0, v2.RandomResizedCrop(64)),
        (0, v2.RandomResizedCrop(64, interpolation=transforms.InterpolationMode.BILINEAR)),
    ],
)
def test_other_transforms_give_their_own_results(folder, place, step):
    ours, theirs = dataset(folder), dataset(folder, ours=False)
    for each in (ours, theirs):
        each.torch_transforms.transforms[place] = step
    assert compare.identical(epoch(ours), epoch(theirs))


@pytest.mark.parametrize(
    "use",
    [
        lambda x: x * 2 - 1,
        lambda x: x[1, :, 2],
        lambda x: torch.nn.functional.interpolate(x, size=3),
        lambda x: torch.cat([x, x]),
        lambda x: x.to("cpu", torch.float16),
        lambda x: (x.dtype, x.shape, len(x), isinstance(x, torch.Tensor), x.numpy()),
        lambda x: (x.sub_(1), x.to(torch.device("cpu")), pickle.loads(pickle.dumps(x))),
        lambda x: pickle.loads(pickle.dumps(copy.deepcopy(x))).float(),
    ],
)
def test_code_that_takes_a_batch_from_the_loader_gets_floats(use):
    raw = torch.arange(256, dtype=torch.uint8).reshape(2, 2, 8, 8)
    assert compare.identical(use(ByteImages.of(raw.clone())), use(raw.float().div(255)))


@pytest.mark.gpu
def test_bytes_become_the_same_floats_on_a_gpu():
    raw = torch.arange(256, dtype=torch.uint8)
    pinned = ByteImages.of(raw).pin_memory()
    assert pinned.raw.is_pinned() and pinned.to(torch.device("cuda", 0), non_blocking=True).cpu().equal(raw / 255)


@pytest.mark.trainer
def test_a_wrong_resize_leaves_no_trace(folder, tmp_path, monkeypatch, trained_before):
    wrong = Overlay(Image, Resampling=SimpleNamespace(BILINEAR=Image.Resampling.NEAREST))
    monkeypatch.setattr(classification, "Image", wrong)
    theirs = train(model := tiny("classify", tmp_path), folder, tmp_path, epochs=2, val=True)
    ours = train(model, folder, tmp_path, ["image_cache", "classification"], epochs=2, val=True, check=True)
    assert ours.usage["classification"].check.status == "differs" and ours.usage["image_cache"].ran == 12
    assert not any(apart(ours, theirs).values()) and ours.trainer.metrics == theirs.trainer.metrics

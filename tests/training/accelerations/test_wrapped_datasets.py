"""A wrapper or a copy that the user's code makes of a dataset gives its own samples, not the original's."""

import copy
import functools
import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Subset
from ultralytics import YOLO
from ultralytics.data import build_dataloader

from tests import loading
from tests.support import tiny
from tests.training.accelerations import test_classification
from tests.whole_runs import train
from yolotune.dataset.demo import generate
from yolotune.inputs import features
from yolotune.training.accelerations.checks import compare
from yolotune.training.compat import datasets, loaders, state, streams


class Relabelled:
    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(vars(self)["inner"], name)

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        item = self.inner[index]
        return item | {"cls": item["cls"] * 0 + 7}


def by_hand(dataset):
    other = object.__new__(type(dataset))
    vars(other).update(vars(dataset))
    return other


def backwards(other):
    for name in {"labels", "im_files", "npy_files", "samples"} & vars(other).keys():
        setattr(other, name, getattr(other, name)[::-1])
    if not datasets.is_of_classes(other):
        other.ims, other.buffer = [None] * len(other), []
    return other


@pytest.mark.trainer
@pytest.mark.parametrize("task, own", [("segment", ["augment", "polygons"]), ("classify", ["classification"])])
def test_a_second_loader_gets_what_it_would_in_plain_training(tmp_path, trained_before, task, own):
    data = generate(tmp_path / "data", task, 12, 6, 96)

    def read(accelerations):
        def callback(trainer):
            dataset = trainer.train_loader.dataset
            copies = backwards(copy.copy(dataset)), backwards(by_hand(dataset))
            for view in (Relabelled(dataset), Subset(Relabelled(dataset), [2, 1]), *copies):
                with state.draws_undone(), datasets.buffer_kept(dataset):
                    seen.append(next(iter(DataLoader(view, 2, collate_fn=list))))
                    seen.append(datasets.items(view, [1, 0]))

        seen, callbacks = [], {"on_train_epoch_end": callback}
        job = {"epochs": 1, "close_mosaic": 0, "mosaic": 0.0, "callbacks": callbacks}
        return seen, train(YOLO(tiny(task, tmp_path)), data, tmp_path, accelerations, **job).usage

    (ours, usage), (theirs, _) = read(["image_cache", *own]), read([])
    assert len(ours) == 8 and compare.identical(ours, theirs)
    assert all(use.ran for use in usage.values()) or not {"reads_by_a_method", "separate_pixels"} <= {*features.names()}


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    return {task: generate(tmp_path_factory.mktemp(task), task, 12, 6, 96) for task in ("segment", "classify")}


def both_ways(images, task, use):
    """Return what `use` makes of a dataset with every acceleration that works in it, and of a plain one."""
    if not {"reads_by_a_method", "separate_pixels"} <= {*features.names()}:
        pytest.skip("this release is too old")
    found = []
    for ours in (True, False):
        if task == "classify":
            dataset = test_classification.dataset(images[task], ours=ours)
        else:
            dataset = loading.dataset(images[task], *loading.ATTACH if ours else (), task=task, mosaic=0.0)
        with state.draws_undone():
            random.seed(0), np.random.seed(0), torch.manual_seed(0)
            found.append(use(dataset))
    return found


def first_batch(dataset):
    return next(iter(DataLoader(dataset, 2, collate_fn=getattr(dataset, "collate_fn", None))))


def with_own(kind, method):
    """Return a subclass that changes what one method gives."""

    class Own(kind):
        pass

    own = {
        "load_image": lambda self, i: (255 - (found := super(Own, self).load_image(i))[0], *found[1:]),
        "update_labels_info": lambda self, label: super(Own, self).update_labels_info(label) | {"im_file": "own"},
        "imread": lambda self, file: 255 - super(Own, self).imread(file),
        "collate_fn": lambda self, items: [item["img"] for item in reversed(items)],
    }
    setattr(Own, method, own[method])
    return Own


@pytest.mark.parametrize("way", ["copied", "shared", "in place"])
@pytest.mark.parametrize(
    "task, method",
    [
        ("segment", "load_image"),
        ("segment", "update_labels_info"),
        ("segment", "collate_fn"),
        ("classify", "imread"),
        ("classify", "collate_fn"),
    ],
)
def test_a_subclass_that_takes_over_a_dataset_has_its_own_methods(images, task, method, way):
    def use(dataset):
        kind = with_own(type(dataset), method)
        if way == "in place":
            other, dataset.__class__ = dataset, kind
        else:
            other = object.__new__(kind)
            other.__dict__ = vars(dataset) if way == "shared" else dict(vars(dataset))
        batch = first_batch(other)
        return batch | {"img": batch["img"][:]} if isinstance(batch, dict) else batch

    assert compare.identical(*both_ways(images, task, use))


@pytest.mark.parametrize("copied", [copy.copy, copy.deepcopy, by_hand])
def test_a_copy_loads_its_own_image_for_any_caller(images, copied):
    assert compare.identical(*both_ways(images, "segment", lambda dataset: backwards(copied(dataset)).load_image(0)))


def test_a_copy_that_shares_the_mosaic_buffer_may_draw_on_its_images(images):
    def use(dataset):
        for _ in range(2):  # the second time, they are lent from the pack
            datasets.forget_images(dataset)
            first_batch(dataset)
        image = copy.copy(dataset).load_image(0)[0]
        image[:9] = 0
        return dataset.load_image(0)

    assert compare.identical(*both_ways(images, "segment", use))


def test_a_copy_of_a_transform_follows_its_own_options(images):
    def use(dataset):
        dataset[0]
        steps = dataset.transforms.transforms
        steps[-1] = copy.copy(steps[-1])
        steps[-1].mask_ratio = 1
        return dataset[0]

    assert compare.identical(*both_ways(images, "segment", use))


@pytest.mark.parametrize("task", ["segment", "classify"])
def test_a_loader_that_collates_in_its_own_way_gets_plain_samples(images, task):
    def use(dataset):
        found = [next(iter(DataLoader(view, 2, collate_fn=list))) for view in (dataset, Subset(dataset, [2, 1]))]
        around_ours = functools.partial(lambda collate, items: items, getattr(dataset, "collate_fn", None))
        found.append(next(iter(DataLoader(dataset, 2, collate_fn=around_ours))))
        assert all(type(item["img"]) is torch.Tensor for items in found for item in items)
        return found

    assert compare.identical(*both_ways(images, task, use))


@pytest.mark.parametrize("task", ["segment", "classify"])
def test_a_loader_that_collates_in_the_datasets_way_gets_lighter_images_that_act_as_plain_ones(images, task):
    def use(dataset):
        found = first_batch(dataset)["img"]
        kinds.append(type(found))
        return found / 255, 2 * found, found**2, found != 114, found <= 9, torch.cat([found, found]), np.asarray(found)

    kinds = []
    assert compare.identical(*both_ways(images, task, use))
    assert kinds[0] is not torch.Tensor is kinds[1]


@pytest.mark.parametrize("task", ["segment", "classify"])
def test_the_workers_of_a_resumable_run_send_the_lighter_images(images, task):
    def use(dataset):
        streams.follow(loader := build_dataloader(dataset, 2, 1))
        kind = type(next(iter(loader))["img"])
        loaders.close(loader)
        return kind

    ours, theirs = both_ways(images, task, use)
    assert ours is not torch.Tensor is theirs


@pytest.mark.trainer
@test_classification.pytestmark
def test_steps_that_the_users_collate_has_made_are_not_counted_as_ours(images, tmp_path, trained_before):
    def wrap(trainer):
        loader = trainer.train_loader
        loader.collate_fn = functools.partial(lambda collate, items: collate(items), loader.collate_fn)
        loader.reset()

    job = tiny("classify", tmp_path), images["classify"], tmp_path
    use = train(*job, ["classification"], callbacks={"on_pretrain_routine_end": wrap}, epochs=1).usage["classification"]
    assert (use.ran, use.fell_back) == (0, 3)

"""A trainer that wraps, copies or patches its dataset or its loader trains on what it would without us."""

import copy

import pytest
import torch
from torch.utils.data import DataLoader, Subset
from ultralytics.data import YOLODataset, build_dataloader
from ultralytics.data.base import BaseDataset
from ultralytics.models.yolo.segment import SegmentationTrainer

from tests.loading import ATTACH, textured
from tests.support import tiny
from tests.whole_runs import apart, train
from yolotune.inputs import features
from yolotune.training.compat import models
from yolotune.training.seams import Overlay

pytestmark = [
    pytest.mark.trainer,
    pytest.mark.skipif("separate_pixels" not in features.names(), reason="this release is too old"),
]


@pytest.fixture
def job(tmp_path, trained_before):
    return tiny("segment", tmp_path), textured(tmp_path / "data", "segment", 12), tmp_path


class OneClass(YOLODataset):
    def update_labels_info(self, label):
        return super().update_labels_info(label | {"cls": 0 * label["cls"]})


class FirstOnly(YOLODataset):
    def __getitems__(self, indices):
        return [self[0] for _ in indices]


class Blanking(Overlay):
    def __len__(self):
        return len(self._original)

    def __iter__(self):
        for batch in self._original:
            batch["img"][:, :, :32] = 0
            yield batch


def as_a(kind, dataset):
    dataset.__class__ = kind
    return dataset


def some_of(dataset):
    subset = Subset(dataset, range(8))
    subset.collate_fn = dataset.collate_fn
    return subset


def loader_of(dataset):
    return build_dataloader(dataset, 4, 0)


@pytest.mark.parametrize(
    "make, idle",
    [
        pytest.param(lambda dataset: loader_of(as_a(OneClass, copy.copy(dataset))), [*ATTACH], id="a subclassed copy"),
        pytest.param(lambda dataset: loader_of(some_of(dataset)), [*ATTACH], id="a subset"),
        pytest.param(lambda dataset: loader_of(as_a(FirstOnly, dataset)), ["augment"], id="its own whole batches"),
        pytest.param(lambda dataset: Blanking(loader_of(dataset)), ["augment"], id="batches changed in place"),
    ],
)
def test_it_learns_the_same_to_the_bit(job, monkeypatch, make, idle):
    class Own(SegmentationTrainer):
        def get_dataloader(self, dataset_path, batch_size=16, rank=0, mode="train"):
            dataset = self.build_dataset(dataset_path, mode, batch_size)
            return make(dataset) if mode == "train" else loader_of(copy.copy(dataset))

    monkeypatch.setattr(models, "stock_trainer", lambda network: Own)
    ours, theirs = (train(*job, each, check=True, epochs=1, close_mosaic=0) for each in (ATTACH, ()))
    assert not any(apart(ours, theirs).values())
    assert [name for name, use in ours.usage.items() if not use.ran] == idle


def test_a_dataset_class_with_its_own_whole_batches_keeps_them(job, monkeypatch):
    monkeypatch.setattr("ultralytics.data.build.YOLODataset", FirstOnly)
    ours, theirs = (train(*job, each, epochs=1) for each in (["augment"], ()))
    assert not any(apart(ours, theirs).values()) and "__getitems__ is not as" in ours.usage["augment"].reason


def test_a_patch_that_is_undone_at_once_costs_nothing(job):
    def patch_and_restore(trainer):
        BaseDataset.load_image = BaseDataset.load_image

    run = train(*job, ATTACH, callbacks={"on_train_epoch_end": patch_and_restore}, epochs=2, close_mosaic=0)
    assert [use.ran for use in run.usage.values()] == [6, 6, 6]
    dataset = run.trainer.train_loader.dataset
    assert dataset.load_image is dataset._yolotune_loading


def test_after_training_the_dataset_is_a_plain_one(job):
    dataset = train(*job, ATTACH, epochs=1).trainer.train_loader.dataset
    assert torch.is_tensor(next(iter(DataLoader(dataset, 2, collate_fn=dataset.collate_fn)))["img"])

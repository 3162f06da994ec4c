"""A wrapper or a copy that the user's code makes of a dataset gives its own samples, not the original's."""

import copy

import pytest
from torch.utils.data import DataLoader, Subset
from ultralytics import YOLO

from tests.support import tiny
from tests.whole_runs import train
from yolotune.dataset.demo import generate
from yolotune.inputs import features
from yolotune.training.accelerations.checks import compare
from yolotune.training.compat import datasets, state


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

"""Workers read the same labels from arrays as from lists, and the trainer keeps its lists."""

import multiprocessing
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from torch.utils.data import get_worker_info

from tests.support import tiny
from tests.whole_runs import apart, train
from yolotune.dataset.demo import generate
from yolotune.inputs import features
from yolotune.training.accelerations import labels

_ARRAYS = arrays(
    st.sampled_from(["f4", "i8"]), st.tuples(st.integers(0, 2), st.integers(1, 2)), elements=st.integers(0, 9)
)
_VALUES = st.recursive(
    st.none() | st.text(max_size=3) | st.just(Path("a")) | _ARRAYS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=6,
)


@given(st.lists(_VALUES, max_size=4))
def test_any_values_come_back(values):
    for given_ in (values, values[:1] * 3):
        assert repr(list(labels.in_arrays(given_))) == repr(given_)


def test_the_collector_is_frozen_only_while_workers_start():
    code = """
import gc
from yolotune.training import garbage
with garbage.frozen():
    assert gc.get_freeze_count()
assert not gc.get_freeze_count()
"""
    assert not subprocess.run([sys.executable, "-c", code]).returncode  # the tests' own process has frozen its own


def relabel(trainer):
    for label in getattr(trainer.train_loader.dataset, "labels", ()):
        label["cls"] = np.ones_like(label["cls"]) * (trainer.epoch % 3)


def workers_reading_arrays(monkeypatch, folder):
    """Return a function that tells which forked workers have read from the arrays."""
    span = labels._Joined._span

    def noting(self, index):
        if worker := get_worker_info():
            (folder / str(worker.id)).touch()
        return span(self, index)

    folder.mkdir()
    monkeypatch.setattr(labels._Joined, "_span", noting)
    return lambda: {int(file.name) for file in folder.iterdir()}


@pytest.mark.trainer
@pytest.mark.parametrize("task, wrong", [("segment", False), ("classify", False), ("pose", True)])
def test_training_is_the_same_with_labels_that_a_callback_changes(tmp_path, monkeypatch, trained_before, task, wrong):
    data, model = generate(tmp_path / "data", task, 16, 12, 96), tiny(task, tmp_path)
    if wrong:
        monkeypatch.setattr(labels._Joined, "_span", lambda self, index: range(self._ends[0], self._ends[1]))
    read = workers_reading_arrays(monkeypatch, tmp_path / "read")
    job = {"epochs": 2, "check": True, "settings": {"workers": 2}, "callbacks": {"on_train_epoch_start": relabel}}
    theirs, ours = train(model, data, tmp_path, **job), train(model, data, tmp_path, ["labels"], **job)
    assert not any(apart(ours, theirs).values()) and ours.trainer.metrics == theirs.trainer.metrics
    if wrong:
        assert "differ" in ours.usage["labels"].reason
    elif not features.starts_workers_at_once():
        assert ours.usage["labels"].ran >= 2
        assert read() == {0, 1} or multiprocessing.get_start_method() != "fork"

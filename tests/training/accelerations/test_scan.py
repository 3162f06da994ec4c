"""Our scan finds the labels and gives the warnings that Ultralytics' does, and repeats no work."""

import contextlib
import logging
import os
import pickle
import shutil
import sqlite3
import sys

import pytest
from PIL import Image
from ultralytics.cfg import get_cfg
from ultralytics.data import dataset as datasets
from ultralytics.utils import LOGGER

from tests.loading import dataset
from tests.support import TINY
from tests.whole_runs import train
from yolotune.dataset.demo import generate
from yolotune.store import folders
from yolotune.training.accelerations import scan
from yolotune.training.accelerations.checks.compare import identical
from yolotune.training.compat import scanning


@pytest.fixture(autouse=True)
def small_and_settled(monkeypatch):
    for name, value in {"MANY_IMAGES": 4, "_SETTLED_SECONDS": 0, "_CHUNK": 5, "_AUDITED": 99}.items():
        monkeypatch.setattr(scan, name, value)


@pytest.fixture
def rescanned(monkeypatch):
    """The names of the images whose new results were stored."""
    names, add = [], scan.ScanStore.add

    def noting(store, rows):
        names.extend(os.path.basename(image).decode() for image, _ in rows)
        add(store, rows)

    monkeypatch.setattr(scan.ScanStore, "add", noting)
    return names


def built(data, ours, **args):
    """The dataset without Ultralytics' own cache, what it found, and its warnings."""
    for file in (data if data.is_dir() else data.parent).rglob("*.cache"):
        file.unlink()
    said, handler = [], logging.Handler()
    handler.emit = lambda record: said.append(record.getMessage())
    LOGGER.addHandler(handler)
    try:
        with scan.Scan.building(None) if ours else contextlib.nullcontext():
            found = (
                datasets.ClassificationDataset(data / "train", get_cfg()) if data.is_dir() else dataset(data, **args)
            )
    finally:
        LOGGER.removeHandler(handler)
    return found, [getattr(found, "labels", None) or found.samples, [line for line in said if "access" not in line]]


def assert_the_same(data, **args):
    found, ours = built(data, True, **args)
    assert identical(ours, built(data, False, **args)[1])
    return found._yolotune_scan


@pytest.mark.parametrize("task", ["detect", "segment", "pose", "classify"])
def test_labels_and_warnings_are_ultralytics_own(tmp_path, task):
    data = generate(tmp_path / "data", task, 24, 4, 48)
    next(tmp_path.glob("data/**/train/**/00000.jpg")).write_bytes(b"no image")
    if task != "classify":
        labels = sorted(tmp_path.glob("data/labels/train/*"))
        labels[1].unlink()
        for file, text in zip(labels[2:], ["", "9 .5 .5 .1 .1", "words", labels[5].read_text() * 2], strict=False):
            file.write_text(text)
    for _ in range(2):
        outcome = assert_the_same(data, **{"task": task} if task != "classify" else {})
        assert (outcome.ours, outcome.reason) == (24, None)
    assert outcome.audited.status == "equal"


def test_only_what_changed_is_scanned_again(own_data, rescanned):
    assert_the_same(own_data)
    assert len(rescanned) == 32
    rescanned.clear()
    labels, images = own_data.parent / "labels/train", own_data.parent / "images/train"
    before, text = (labels / "00001.txt").stat(), (labels / "00001.txt").read_text()
    (labels / "00001.txt").write_text(("1" if text[0] == "0" else "0") + text[1:])  # the same size and time
    os.utime(labels / "00001.txt", ns=(before.st_atime_ns, before.st_mtime_ns))
    (labels / "00002.txt").unlink()
    shutil.copyfile(images / "00003.jpg", images / "new.jpg")
    (images / "00004.jpg").unlink()
    assert_the_same(own_data)
    assert rescanned == ["00001.jpg", "00002.jpg", "new.jpg"]
    own_data.write_text("train: images/train\nval: images/val\nnames: [one]\n")  # which makes most labels corrupt
    assert assert_the_same(own_data).reason is None


def test_what_passed_under_a_scripts_own_limit_on_pixels_is_scanned_again(own_data, monkeypatch):
    monkeypatch.setattr(scan, "_AUDITED", 0)
    Image.new("RGB", (400, 400)).save(own_data.parent / "images/train/00001.jpg")
    assert len(built(own_data, True)[0]) == 32
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 20_000)
    assert len(built(own_data, True)[0]) == 31


def test_a_file_that_has_only_just_changed_is_not_stored(own_data, rescanned, monkeypatch):
    monkeypatch.setattr(scan, "_SETTLED_SECONDS", 600)
    assert assert_the_same(own_data).ours == 32 and not rescanned


def test_a_wrong_or_damaged_store_costs_only_time(own_data):
    assert_the_same(own_data)
    (file,) = folders.place("scans").parent.glob("*.sqlite")
    with contextlib.closing(sqlite3.connect(file)) as connection, connection:
        connection.execute("UPDATE scans SET result = ?", [pickle.dumps([None] * 10)])
    assert "differ" in assert_the_same(own_data).reason and not file.exists()
    file.write_bytes(b"damaged" * 999)
    assert assert_the_same(own_data).ours == 32


def test_ultralytics_scans_what_a_dead_helper_has_left(own_data, monkeypatch):
    stamp = scan._stamp
    monkeypatch.setattr(scan, "_AUDITED", 0)
    monkeypatch.setattr(scan, "_stamp", lambda job: os._exit(1) if "00020" in job[0] else stamp(job))
    assert assert_the_same(own_data).reason


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the helpers are threads")
def test_images_that_need_a_plugin_are_left_to_ultralytics_threads(own_data, monkeypatch):
    def refuse(*args):
        raise scanning.NeedsAPlugin

    monkeypatch.setattr(scanning, "refuse_plugins", lambda: setattr(Image, "open", refuse))
    assert assert_the_same(own_data).ours == 1


@pytest.mark.trainer
def test_a_run_counts_its_images_and_leaves_the_users_scan_alone(own_data, tmp_path, monkeypatch):
    assert train(TINY, own_data, tmp_path, ["scan"], epochs=1, check=True).usage["scan"].ran == 40
    sound, seen = datasets.verify_image_label, []
    monkeypatch.setattr(datasets, "verify_image_label", lambda job: seen.append(scanning.files_in(job)) or sound(job))
    (own_data.parent / "labels/train.cache").unlink()
    use = train(TINY, own_data, tmp_path, ["scan"], epochs=1, check=True).usage["scan"]
    assert len(seen) == 32 and "verify_image_label" in use.reason

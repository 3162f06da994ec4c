"""Files that earlier releases wrote still open whole. Never edit the stored ones: add a folder for a new version."""

import contextlib
import json
import os
import sqlite3
import time

import pytest
import yaml
from PIL import Image

import yolotune
from tests.support import ROOT, TINY, read_plan
from yolotune.dataset.layout import resolve
from yolotune.dataset.staging.stage import stage
from yolotune.domain import records
from yolotune.domain.job import Job
from yolotune.domain.settings import Settings
from yolotune.domain.trial import Request, Trial
from yolotune.report.page import render
from yolotune.store import history
from yolotune.store.journal import Journal
from yolotune.store.results import read_result
from yolotune.store.run_record import RunRecord

STORED = ROOT / "tests" / "data" / "format-1"


def holds(whole, part):
    if isinstance(part, dict):
        return all(key in whole and holds(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part


def test_a_result_and_a_journal():
    result = read_result(STORED / "yolotune.json")
    assert holds(json.loads(records.to_json(result)), json.loads((STORED / "yolotune.json").read_text()))
    assert "Simulated" in render(result)
    record = json.loads((STORED / "journal.jsonl").read_text())
    assert holds(records.plain(records.load(Trial, record["trial"])), record["trial"])


def test_a_plan_whose_settings_are_the_one_place_to_edit(tmp_path):
    plan = read_plan(STORED / "yolotune.plan.yaml")
    assert plan.settings == Settings(workers=3, batch=32, ranks=2, threads=4, channels_last=True, allocator="glibc")
    assert (plan.train["batch"], plan.train["device"], plan.measured.cpus) == (32, "cpu", 16)
    (edited := tmp_path / "plan.yaml").write_text(
        (STORED / "yolotune.plan.yaml").read_text().replace("batch: 32", "batch: 16")
    )
    assert read_plan(edited).train["batch"] == 16


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8", "\r"), ("utf-16", "\r\n")])
def test_a_config_however_it_is_saved(tmp_path, encoding, newline):
    text = (STORED / "yolotune.yaml").read_text(encoding="utf-8")
    (file := tmp_path / "config.yaml").write_bytes(text.replace("\n", newline).encode(encoding))
    config = read_plan(file)
    assert (config.settings, config.train["data"], config.measured.cpus) == (None, "/data/data.yaml", 16)


def small_dataset(root):
    """Its files have the same sizes and times everywhere, as the stored record of its staged copy needs."""
    for split in ("train", "val"):
        image, label = root / "images" / split / "a.bmp", root / "labels" / split / "a.txt"
        for file in (image, label):
            file.parent.mkdir(parents=True)
        Image.new("RGB", (128, 96), "red").save(image)
        label.write_bytes(b"0 0.5 0.5 0.2 0.2\n")
        for file in (image, label):
            os.utime(file, (1e9, 1e9))
    (root / "data.yaml").write_text("train: images/train\nval: images/val\nnames: [thing]\n")
    return root / "data.yaml"


def test_a_staged_copy_is_still_up_to_date(tmp_path):
    data, out = small_dataset(tmp_path / "source"), tmp_path / "staged"
    layout, job = resolve(str(data), "detect"), Job("yolo11n.yaml", str(data), imgsz=64)
    assert stage(layout, job, out, threads=1).written == 2
    (out / "yolotune-stage.db").unlink()
    with contextlib.closing(sqlite3.connect(out / "yolotune-stage.db")) as db:
        db.executescript((STORED / "yolotune-stage.sql").read_text().replace("{source}", str(data.parent)))
    again = stage(layout, job, out, threads=1)
    assert (again.images, again.written, again.removed) == (2, 0, 0)


def test_a_journal_is_still_found_by_its_keys(tmp_path):
    record = json.loads((STORED / "journal.jsonl").read_text())
    settings = records.load(Settings, record["trial"]["requested"])
    request = {"settings": record["trial"]["requested"], "stock": False, "purpose": "screen", "repeat": 0}
    key = records.digest(request | {"window_seconds": 2.5, "limit_seconds": 0})
    (file := tmp_path / "journal.jsonl").write_text(json.dumps(record | {"key": key, "time": time.time()}))
    assert Journal(file, measure=None).measure(Request(settings, False)).reused


def test_a_staged_copys_record_of_version_2(tmp_path):
    data, out = small_dataset(tmp_path / "source"), tmp_path / "staged"
    layout, job = resolve(str(data), "detect"), Job("yolo11n.yaml", str(data), imgsz=128)
    stage(layout, job, out, threads=1)
    (out / "yolotune-stage.db").unlink()
    with contextlib.closing(sqlite3.connect(out / "yolotune-stage.db")) as db:
        db.executescript(
            (STORED.with_name("format-2") / "yolotune-stage.sql").read_text().replace("{source}", str(data.parent))
        )
    again = stage(layout, job, out, threads=1)
    assert (again.images, again.written, again.set_aside) == (2, 0, 0)


def test_a_runs_record():
    stored = json.loads((STORED / "yolotune-run.json").read_text())
    assert holds(json.loads(records.to_json(records.load(RunRecord, stored))), stored)


@pytest.mark.trainer
@pytest.mark.parametrize("name", ["yolotune.yaml", "yolotune.plan.yaml"])
def test_a_stored_config_and_plan_train(own_data, tmp_path, name):
    own = {"data": own_data, "imgsz": 64, "epochs": 1, "workers": 0, "project": tmp_path, "name": "run", "plots": False}
    yolotune.train(STORED / name, TINY, **own)
    assert yaml.safe_load((tmp_path / "run" / "args.yaml").read_text())["batch"] == 32
    assert (tmp_path / "run" / "weights" / "best.pt").exists()


def test_earlier_winners_and_a_torn_file_of_them(tmp_path):
    (winner,) = history.WINNERS.read(STORED / "winners.json")
    assert (winner.imgsz, winner.settings) == (320, Settings(ranks=2, threads=1, channels_last=True, allocator="glibc"))
    (torn := tmp_path / "torn.json").write_bytes((STORED / "winners.json").read_bytes()[:50])
    assert history.WINNERS.read(torn) == []


def test_this_machines_timings_and_a_torn_file_of_them(tmp_path):
    (timing,) = history.TIMINGS.read(STORED / "timings.json")
    assert (timing.model, timing.device, timing.loader) == ("yolo11n.pt", 1.5, 0.8)
    (torn := tmp_path / "torn.json").write_bytes((STORED / "timings.json").read_bytes()[:50])
    assert history.TIMINGS.read(torn) == []


def test_the_accelerations_that_a_cached_plan_has_lost():
    assert history.LEFT_OUT.read(STORED / "left-out.json") == ["graph"]

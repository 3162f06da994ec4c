"""A staged copy is whole or plainly unfinished, and staging harms neither the source nor others' files."""

import contextlib
import errno
import os
import shutil
import sqlite3
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

import yolotune
from tests.support import TINY, mounted, run, tree
from yolotune.advice.doctor import examine
from yolotune.dataset.demo import generate
from yolotune.dataset.layout import resolve
from yolotune.dataset.staging.discard import discard
from yolotune.dataset.staging.stage import stage
from yolotune.domain.job import Job


@pytest.fixture
def copy(tmp_path):
    return tmp_path / "staged"


def interrupted(data, out, imgsz, after=5, task="detect"):
    def interrupt(done, total):
        if done == after:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        stage(resolve(str(data), task), Job("yolo11n.pt", task=task, imgsz=imgsz), out, 1, progress=interrupt)


@pytest.mark.parametrize("linked", ["labels", "labels/train", "images", "images/val"])
def test_nothing_is_written_or_deleted_through_a_link(large, staging, cli, copy, linked):
    staging(large)
    shutil.rmtree(copy / linked)
    (copy / linked).symlink_to(large.parent / linked)
    before = tree(large.parent)
    printed = cli("stage", large, "--imgsz", "96", "--out", copy)
    assert tree(large.parent) == before and printed.code == 2 and "through a link" in printed.err


def test_an_interrupted_change_of_size_leaves_no_image_at_the_wrong_one(large, staging, cli, copy):
    staging(large, "--imgsz", "320")
    interrupted(large, copy, 32)
    assert not (copy / "data.yaml").exists() and "unfinished staged copy" in cli("doctor", copy / "data.yaml").err
    staging(large, "--imgsz", "320")
    assert {Image.open(file).width for file in copy.rglob("*.jpg")} == {320}


def test_images_deleted_after_an_interruption_are_not_kept(large, staging, copy):
    interrupted(large, copy, 64)
    for image in sorted(large.parent.glob("images/train/*"))[1:]:
        image.unlink()
    staging(large)
    assert os.listdir(copy / "images/train") == ["00000.jpg"] and os.listdir(copy / "labels/train") == ["00000.txt"]


def test_another_datasets_copy_is_refused_and_doctor_names_a_folder_for_each(large, staging, cli, copy, tmp_path):
    other = generate(tmp_path / "elsewhere" / large.parent.name, train=4, val=2, width=333)
    staging(large)
    before = tree(copy)
    printed = cli("stage", other, "--imgsz", "64", "--out", copy)
    assert printed.code == 2 and str(large) in printed.err and tree(copy) == before
    found = (examine(yolotune.recommend(data, imgsz=32)) for data in (large, other))
    fixes = [{finding.id: finding.fix for finding in each}["oversized-images"] for each in found]
    assert len({fix.partition("--out")[2] for fix in fixes}) == 2


def test_a_renamed_class_leaves_the_copy(tmp_path, staging, copy):
    data = generate(tmp_path / "source", "classify", 6, 3, 400)
    staging(data)
    for split in ("train", "val"):
        (data / split / "disc").rename(data / split / "wheel")
    staging(data)
    assert sorted(os.listdir(copy / "train")) == sorted(os.listdir(copy / "val")) == ["square", "triangle", "wheel"]


@pytest.mark.trainer
def test_ultralytics_cannot_train_on_an_unfinished_classification_copy(tmp_path, copy):
    from ultralytics.data.utils import check_cls_dataset

    interrupted(generate(tmp_path / "source", "classify", 9, 3, 400), copy, 64, task="classify")
    with pytest.raises(FileNotFoundError):
        check_cls_dataset(copy)


def test_others_files_and_edits_stay(large, staging, cli, copy):
    staging(large)
    (copy / "notes").mkdir()
    for name in ("notes/x.cache", "labels/mine.cache", "images/train/notes.md", "unreadable.txt"):
        (copy / name).write_text("mine")
    (copy / "data.yaml").write_text(edited := (copy / "data.yaml").read_text() + "# mine\nlicence: CC0\n")
    (copy / "labels/train/00001.txt").write_text("0 0.5 0.5 0.1 0.1\n")
    interrupted(large, copy, 96)
    assert not os.listdir(copy / "images/train")
    staging(large, "--imgsz", "96")
    assert sum(file.is_file() and file.read_bytes() == b"mine" for file in copy.rglob("*")) == 4
    assert (copy / "images/train/notes.md").exists() and (copy / "data.yaml").read_text() == edited
    assert [file.read_text() for file in copy.glob("set-aside/*/labels/train/*")] == ["0 0.5 0.5 0.1 0.1\n"]
    (copy / "data.yaml").write_text(edited := edited.replace("disc", "wheel"))
    printed = cli("stage", large, "--imgsz", "64", "--out", copy)
    assert printed.code == 2 and "`names`" in printed.err and (copy / "data.yaml").read_text() == edited


def test_a_strangers_image_is_neither_deleted_nor_passed_as_the_sources(large, staging, cli, copy):
    staging(large)
    Image.new("RGB", (20, 20)).save(copy / "images/train/mine.jpg")
    printed = cli("stage", large, "--imgsz", "64", "--out", copy)
    assert printed.code == 2 and "mine.jpg" in printed.err and (copy / "images/train/mine.jpg").exists()


def test_a_label_that_keeps_its_size_and_time_is_still_refreshed(large, staging, copy):
    label = large.parent / "labels/train/00000.txt"
    for kind in "01":
        label.write_text(f"{kind} 0.5 0.5 0.2 0.2\n")
        os.utime(label, (1e9, 1e9))
        staging(large)
    assert (copy / "labels/train/00000.txt").read_text() == label.read_text()


@pytest.mark.trainer
def test_a_copy_does_not_change_under_a_running_job(large, plan, tmp_path):
    from ultralytics import YOLO

    file, home, seen = plan(train={"data": str(large)}, staged=True), tmp_path / "copies", []

    def change_the_source_and_start_again(trainer):
        if trainer.epoch == 0:
            before = tree(own := Path(trainer.train_loader.dataset.im_files[0]).parents[2])
            for image in sorted(large.parent.glob("images/train/*"))[6:]:
                image.unlink()
            second = run("train", file, "epochs=1", "name=b", "--stage-dir", home, cwd=tmp_path)
            refused = run("stage", large, "--imgsz", "64", "--out", own, cwd=tmp_path, code=2)
            seen.extend([tree(own) == before, "Staged 10 images" in second.stderr, "is reading" in refused.stderr])

    model = YOLO(TINY)
    model.add_callback("on_train_epoch_start", change_the_source_and_start_again)
    yolotune.train(file, model, stage_dir=home)
    assert seen == [True, True, True]


@pytest.mark.parametrize("word", ["data=staged/data.yaml", "cfg=job.yaml"])
def test_nor_under_plain_yolo_train(large, staging, cli, copy, word):
    staging(large)
    (copy.parent / "job.yaml").write_text("data: staged/data.yaml")
    command = [sys.executable, "-c", "input()", "train", word]
    with subprocess.Popen(command, cwd=copy.parent, stdin=subprocess.PIPE) as job:
        codes = [cli("stage", large, "--imgsz", size, "--out", copy).code for size in (64, 96)]
        job.communicate(b"\n")
    assert codes == [0, 2]


@pytest.mark.parametrize("kind", ["list", "linked folder", "linked labels", "linked image"])
def test_it_stays_out_of_every_folder_that_the_source_reads(large, cli, tmp_path, kind):
    (far := tmp_path / "far").mkdir()
    source = large.parent
    if kind == "list":
        shutil.copy(source / "images/train/00000.jpg", far)
        (source / "train.txt").write_text(f"{far}/00000.jpg\n")
        large.write_text(large.read_text().replace("images/train", "train.txt"))
    elif kind == "linked folder":
        (source / "images/train/more").symlink_to(far)
    elif kind == "linked labels":
        shutil.rmtree(source / "labels/train")
        (source / "labels/train").symlink_to(far)
    else:
        (source / "images/train/link.jpg").symlink_to(shutil.copy(source / "images/train/00000.jpg", far))
    before = tree(tmp_path)
    printed = cli("stage", large, "--imgsz", "64", "--out", far / "small")
    assert printed.code == 2 and "overlaps" in printed.err and tree(tmp_path) == before


@pytest.mark.parametrize(
    ("owner", "name", "error", "cause"),
    [
        (cv2, "imdecode", MemoryError(), "Memory ran out"),
        (cv2, "resize", cv2.error("(-4:Insufficient memory) Failed to allocate"), "Memory ran out"),
        (Image, "open", OSError("out of memory when reading image file"), "Memory ran out"),
        (Image, "open", OSError(errno.EMFILE, "Too many open files"), "ulimit"),
        (Image, "open", OSError(errno.EIO, "Input/output error"), "Input/output"),
    ],
)
def test_the_machines_trouble_is_an_error_and_drops_no_image(large, cli, copy, monkeypatch, owner, name, error, cause):
    def fail(*args, **kwargs):
        raise error

    monkeypatch.setattr(owner, name, fail)
    printed = cli("stage", large, "--imgsz", "64", "--out", copy)
    assert printed.code == 1 and cause in printed.err and not (copy / "data.yaml").exists()


def test_memory_that_really_runs_out(large, copy):
    Image.new("RGB", (9000, 9000)).save(large.parent / "images/train/huge.png", compress_level=1)
    code = (
        "import resource, psutil, yolotune.dataset.staging.stage; from yolotune.cli.app import main; "
        "resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + (150 << 20),) * 2); main()"
    )
    words = ["stage", large, "--imgsz", "64", "--out", copy]
    done = subprocess.run([sys.executable, "-c", code, *words], capture_output=True, text=True)
    assert done.returncode == 1 and "Memory ran out" in done.stderr and not (copy / "data.yaml").exists()


@pytest.mark.trainer
@pytest.mark.parametrize("channels", [1, 3])
def test_every_format_is_staged_the_way_up_that_ultralytics_reads_it(tmp_path, staging, channels):
    from ultralytics.data.dataset import YOLODataset
    from ultralytics.data.utils import IMG_FORMATS, check_det_dataset

    data = generate(tmp_path / "source", train=1, val=1, width=200)
    data.write_text(data.read_text() + f"channels: {channels}\n")
    picture, train = Image.open(data.parent / "images/train/00000.jpg"), data.parent / "images/train"
    for suffix in {"jpg", "mpo", "png", "webp", "tif", "avif", "jp2", "bmp"} & set(IMG_FORMATS):
        for orientation in (1, 3, 6, 7):
            (exif := Image.Exif())[274] = orientation
            picture.save(train / f"{suffix}{orientation}.{suffix}", exif=exif.tobytes())
    specs = [check_det_dataset(str(file)) for file in (data, staging(data, "--lossless")["data"])]
    source, staged = (YOLODataset(spec["train"], data=spec, imgsz=64, augment=False) for spec in specs)
    assert len(source) == len(staged) > 20
    for index, file in enumerate(source.im_files):
        if not (channels == 1 and source.load_image(index)[0].shape[2] == 3):  # which older releases cannot train on
            np.testing.assert_array_equal(source.load_image(index)[0], staged.load_image(index)[0], file)


def test_training_larger_than_a_copy_is_warned_of(large, staging, cli, plan):
    data = staging(large, "--imgsz", "96")["data"]
    findings = [examine(yolotune.recommend(data, imgsz=size)) for size in (640, 96)]
    assert [any(f.id == "staged-too-small" for f in each) for each in findings] == [True, False]
    assert "staged at 96 pixels" in cli("train", plan(), f"data={data}", "imgsz=128", "epochs=1").err


def test_a_damaged_record_is_named(large, staging, cli, copy):
    staging(large)
    (copy / "yolotune-stage.db").write_bytes(b"junk" * 1000)
    printed = cli("stage", large, "--imgsz", "64", "--out", copy)
    assert printed.code == 2 and "is damaged" in printed.err and "room" not in printed.err


def test_a_read_only_disk_is_named(large, tmp_path, copy):
    copy.mkdir()
    prefix = mounted(f"-t tmpfs -o ro none {copy}")
    done = run("stage", large, "--imgsz", "64", "--out", copy, cwd=tmp_path, prefix=prefix, code=1)
    assert "Fix: That disk is read-only" in done.stderr


def test_a_link_loop_among_the_images_is_skipped(large, staging):
    (large.parent / "images/train/loop").symlink_to("loop")
    (large.parent / "images/train/up").symlink_to(".")
    assert staging(large)["images"] == 16 and yolotune.recommend(large).dataset.train_images == 12


def as_version_1(copy, data, imgsz):
    """Give a copy the record that version 1 kept."""
    from yolotune.domain import records

    recipe = {"sizing": {"pixels": imgsz, "side": "long"}, "lossless": False, "channels": 3}
    (copy / "yolotune-stage.db").unlink()
    with contextlib.closing(sqlite3.connect(copy / "yolotune-stage.db")) as db, db:
        db.executescript("PRAGMA user_version = 1; CREATE TABLE files (stem BLOB, source, stamp, target, run);")
        for image in data.parent.glob("images/*/*"):
            name = image.relative_to(data.parent)
            label = data.parent / "labels" / name.parent.name / f"{name.stem}.txt"
            stamp = records.digest([recipe, *((f.stat().st_size, f.stat().st_mtime_ns) for f in (image, label))])
            row = (bytes(name.with_suffix("")), bytes(image), stamp, bytes(name), 1)
            db.execute("INSERT INTO files VALUES (?, ?, ?, ?, ?)", row)


def test_a_copy_of_version_1_tells_its_size_and_source_and_is_mended(large, staging, cli, copy, tmp_path):
    staging(large)
    as_version_1(copy, large, 64)
    assert yolotune.recommend(copy / "data.yaml").dataset.shrunk_to.pixels == 64
    other = generate(tmp_path / "other", train=2, val=1)
    assert cli("stage", other, "--imgsz", "64", "--out", copy).code == 2
    Image.new("RGB", (32, 24)).save(copy / "images/train/00003.jpg")
    assert staging(large)["written"] == 1 and Image.open(copy / "images/train/00003.jpg").width == 64


@pytest.mark.parametrize("part", ["", "labels"])
def test_a_source_that_vanishes_meanwhile_leaves_the_copy_unfinished(large, staging, copy, part):
    gone = large.parent / part

    def unmount(done, total):
        if done == 1:
            gone.rename(copy.with_name("away"))

    with pytest.raises(yolotune.YolotuneError, match="source changed"):
        stage(resolve(str(large), "detect"), Job("yolo11n.pt", imgsz=64), copy, 1, progress=unmount)
    assert not (copy / "data.yaml").exists()
    copy.with_name("away").rename(gone)
    assert staging(large)["images"] == len(list(copy.glob("labels/*/*.txt"))) == 16


def test_a_label_edited_in_a_copy_of_version_1_is_kept(large, staging, copy):
    staging(large)
    as_version_1(copy, large, 64)
    (copy / "labels/train/00001.txt").write_text("mine")
    assert staging(large, "--imgsz", "96")["set_aside"] == 1


def test_a_copy_of_a_copy_knows_how_small_it_is(large, staging, cli, tmp_path):
    cli("stage", staging(large)["data"], "--imgsz", "160", "--out", tmp_path / "second")
    assert yolotune.recommend(tmp_path / "second/data.yaml").dataset.shrunk_to.pixels == 64


@pytest.mark.parametrize("task", ["detect", "classify"])
def test_an_unfinished_copy_is_discarded_whole(tmp_path, copy, task):
    interrupted(generate(tmp_path / "source", task, 9, 3, 400), copy, 64, task=task)
    assert discard(copy) is None and not copy.exists()

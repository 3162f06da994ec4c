import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.support import mounted, run, tree
from yolotune.dataset.demo import generate
from yolotune.dataset.layout import resolve
from yolotune.dataset.staging.stage import stage
from yolotune.domain.job import Job


@pytest.mark.trainer
@pytest.mark.parametrize("task", ["detect", "segment", "pose", "obb"])
def test_ultralytics_sees_the_same_pixels_and_labels(tmp_path, staging, task):
    from ultralytics.data.dataset import YOLODataset
    from ultralytics.data.utils import check_det_dataset

    data = generate(tmp_path / "source", task, 6, 2, 333)
    with Image.open(sideways := data.parent / "images/train/00000.jpg") as image:
        (exif := image.getexif())[274] = 6
        image.load()
        image.save(sideways, exif=exif)
    before = tree(data.parent)
    copy = staging(data, "--lossless")["data"]
    assert tree(data.parent) == before
    specs = [check_det_dataset(str(file)) for file in (data, copy)]
    source, staged = (YOLODataset(spec["train"], data=spec, task=task, imgsz=64, augment=False) for spec in specs)
    assert len(staged) == 6 and specs[0]["names"] == specs[1]["names"] and source.load_image(0)[0].shape[:2] == (64, 48)
    for index in range(6):
        np.testing.assert_array_equal(source.load_image(index)[0], staged.load_image(index)[0])
        for key in ("cls", "bboxes", "segments", "keypoints"):
            np.testing.assert_array_equal(source.labels[index][key], staged.labels[index][key])


def test_classification_keeps_its_classes_and_enough_pixels_for_its_crops(tmp_path, staging):
    data = generate(tmp_path / "source", "classify", 6, 3, 400)
    (data / "train" / "empty").mkdir()
    copy = Path(staging(data)["data"])
    assert sorted(os.listdir(copy / "train")) == ["disc", "empty", "square", "triangle"]
    assert Image.open(next(copy.glob("val/disc/*"))).size == (140, 105)


def test_jpeg_is_close_to_lossless_and_small_images_are_copied(large, staging, tmp_path):
    Image.new("RGB", (40, 30)).save(small := large.parent / "images/train/small.png")
    assert staging(large)["psnr"] > 35
    assert (tmp_path / "staged/images/train/small.png").read_bytes() == small.read_bytes()


def test_only_what_changed_is_refreshed(large, staging, tmp_path):
    source, copy = large.parent, tmp_path / "staged"
    assert [staging(large)["written"] for _ in range(2)] == [16, 0]
    (source / "labels/train/00001.txt").write_text("1 0.5 0.5 0.2 0.2\n")
    (source / "labels/train/00002.txt").unlink()
    (source / "images/train/00003.jpg").unlink()
    (copy / "images/train/00004.jpg").unlink()
    (copy / "labels/train.cache").touch()
    again = staging(large)
    assert not (copy / "labels/train.cache").exists()
    assert (again["written"], again["removed"], again["images"]) == (3, 1, 15)
    assert (copy / "labels/train/00001.txt").read_text() == "1 0.5 0.5 0.2 0.2\n"
    assert not list(copy.glob("labels/train/0000[23].*")) and not (copy / "images/train/00003.jpg").exists()
    assert staging(large, "--lossless")["written"] == 15 and not list(copy.rglob("*.jpg"))


def test_an_interrupted_copy_cannot_be_trained_on_and_resumes(large, staging, tmp_path):
    def interrupt(done, total):
        if done == 5:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        stage(resolve(str(large), "detect"), Job("yolo11n.pt", imgsz=64), tmp_path / "staged", 1, progress=interrupt)
    assert not (tmp_path / "staged" / "data.yaml").exists()
    assert staging(large)["written"] == 11


def test_unreadable_images_are_reported_and_namesakes_kept_apart(large, staging, tmp_path):
    train = large.parent / "images" / "train"
    (train / "broken.jpg").write_bytes(b"junk")
    Image.open(train / "00000.jpg").save(train / "00000.png")
    staged = staging(large)
    assert (staged["images"], staged["unreadable"]) == (17, 1)
    assert "broken.jpg" in (tmp_path / "staged" / "unreadable.txt").read_text()
    assert len(list(tmp_path.glob("staged/labels/train/00000*.txt"))) == 2


def test_it_refuses_the_source_and_other_peoples_folders(large, cli, tmp_path):
    shutil.copytree(large.parent, other := tmp_path / "other")
    before = tree(tmp_path)
    for out in (large.parent, large.parent / "small", tmp_path, other):
        assert cli("stage", large, "--imgsz", "64", "--out", out).code == 2
    assert tree(tmp_path) == before


def test_our_cache_may_lie_under_the_datasets_root(large, cli, monkeypatch):
    monkeypatch.setenv("YOLOTUNE_CACHE", str(cache := large.parent / ".cache"))
    assert cli("stage", large, "--imgsz", "64", "--out", cache / "staged").code == 0


def test_free_space_is_checked_first(large, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    done = run(
        "stage",
        large,
        "--imgsz",
        "320",
        "--out",
        disk,
        cwd=tmp_path,
        prefix=mounted(f"-t tmpfs -o size=100k none {disk}"),
        code=2,
    )
    assert "The copy needs about" in done.stderr

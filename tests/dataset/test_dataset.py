"""Datasets as people write them resolve, and are counted, as Ultralytics does."""

import json
import os
import shutil
from pathlib import Path

import pytest
from PIL import Image

from yolotune.dataset import listing
from yolotune.dataset.demo import generate
from yolotune.dataset.layout import resolve
from yolotune.dataset.sample import describe
from yolotune.domain.job import Job
from yolotune.inputs import installed

NAMES = "names: [a, b, c]\n"
SPLITS = "train: images/train\nval: images/val\n"
FORMS = {
    "no path": SPLITS + NAMES,
    "absolute path": "path: {root}\n" + SPLITS + NAMES,
    "path from the current folder": "path: ../data\n" + SPLITS + NAMES,
    "dot": "path: .\ntrain: ../data/images/train\nval: ../data/images/val\n" + NAMES,
    "roboflow": "train: ../images/train\nval: ../images/val\ntest: ../test/images\nnc: 3\n"
    + NAMES
    + "roboflow:\n  version: 1\n",
    "lists": "train: [images/train, images/val]\nval:\n  - images/val\n" + NAMES,
    "text files": "train: list.txt\nval: [list.txt, images/val]\n" + NAMES,
    "validation": "train: images/train\nvalidation: images/val\n" + NAMES,
    "map": SPLITS + "names:\n  0: 猫\n  1: no\n  2: yes\n",
    "nc alone": SPLITS + "nc: 3\n",
}


def ultralytics_view(data):
    from ultralytics.data.base import BaseDataset
    from ultralytics.data.utils import check_det_dataset

    spec, lister = check_det_dataset(str(data), autodownload=False), BaseDataset.__new__(BaseDataset)
    lister.prefix, lister.fraction = "", 1.0
    return [sorted(map(os.path.abspath, lister.get_img_files(spec[split]))) for split in ("train", "val")], spec[
        "names"
    ]


def our_view(data):
    layout = resolve(str(data), "detect")
    return [sorted(map(os.path.abspath, listing.images(layout, split))) for split in ("train", "val")], layout.names


@pytest.fixture
def root(own_data, cli):
    train = own_data.parent / "images" / "train"
    for name in ("nested/deep.JPG", ".hidden.jpg", ".trash/old.jpg", "notes.txt"):
        (train / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(train / "00000.jpg", train / name)
    (own_data.parent / "list.txt").write_bytes(
        f"./images/train/00001.jpg\r\n\r\n{train}/00002.jpg\r\n../data/images/train/00003.jpg\r\n".encode()
    )
    return own_data.parent


@pytest.mark.trainer
@pytest.mark.parametrize("form", FORMS)
def test_each_form_resolves_to_ultralytics_images(root, form):
    (root / "data.yaml").write_text(FORMS[form].format(root=root), encoding="utf-8")
    assert our_view(root / "data.yaml") == ultralytics_view(root / "data.yaml")


@pytest.mark.trainer
@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8-sig", "\n"), ("utf-8", "\r\n"), ("utf-16", "\r\n"), ("utf-16-be", "\n")]
)
def test_encodings_and_line_ends(root, encoding, newline):
    (root / "data.yml").write_bytes((SPLITS + NAMES).replace("\n", newline).encode(encoding))
    (root / "data.yaml").unlink()
    assert our_view(root) == our_view(root / "data.yml") == ultralytics_view(root / "data.yml")


def test_a_relative_root_is_looked_up_in_the_datasets_folder(root, tmp_path, monkeypatch):
    (settings := tmp_path / "Ultralytics" / "settings.json").parent.mkdir()
    settings.write_text(json.dumps({"datasets_dir": str(tmp_path)}))
    monkeypatch.setenv("YOLO_CONFIG_DIR", str(tmp_path))
    Path("mine.yaml").write_text("path: data\n" + SPLITS + NAMES)
    assert installed.folders()["datasets_dir"] == str(tmp_path) and resolve("mine.yaml", "detect").root == root


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 60))
MISTAKES = {
    "Rename `valid:`": "train: images/train\nvalid: images/val\n" + NAMES,
    "is a Windows path": "train: C:\\data\\images\\train\nval: images/val\n" + NAMES,
    "are escapes": 'train: "images\\train"\nval: images/val\n' + NAMES,
    "Backslashes are escapes": 'train: "C:\\Users\\me"\nval: images/val\n' + NAMES,
    "nc: 2 but has 3 names": SPLITS + NAMES + "nc: 2\n",
    "numbered 1 to 2": SPLITS + "names: {1: a, 2: b}\n",
    "GBK": (SPLITS + "names: [猫, 狗, 鸟]\n").encode("gbk"),
    "images/gone": "train: images/gone\nval: images/val\n" + NAMES,
    "never from the file's": "path: images\ntrain: train\nval: val\n" + NAMES,
    "is empty": "",
    "not valid YAML": "train: [a\nval: b\n",
    "`key: value`": "- a\n",
    "no list of class names": SPLITS,
    "not a path": "train: 5\nval: images/val\n" + NAMES,
    "no train images": "train: labels/train\nval: images/val\n" + NAMES,
    "aliases are expanded": BOMB,
    "contains itself": "names: &a [*a]\n",
    "nests deeper": "names: " + "[" * 5000,
    "larger than 8 MiB": "#" * (9 << 20),
}


@pytest.mark.parametrize("cause", MISTAKES)
def test_each_mistake_is_named_with_its_fix(root, cli, cause):
    content = MISTAKES[cause]
    (root / "data.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    printed = cli("recommend", root / "data.yaml")
    assert printed.code == 2 and cause in printed.err and "\nFix: " in printed.err


@pytest.mark.parametrize(
    ("model", "cause"),
    [("yolo11n-seg.pt", "needs polygons"), ("yolo11n-pose.pt", "kpt_shape"), ("yolo11n-cls.pt", "takes a folder")],
)
def test_a_model_for_another_task(own_data, cli, model, cause):
    printed = cli("recommend", own_data, "--model", model)
    assert printed.code == 2 and cause in printed.err


@pytest.mark.trainer
def test_corrupt_missing_and_empty_are_counted_as_ultralytics_counts_them(own_data):
    from ultralytics.data.dataset import YOLODataset
    from ultralytics.data.utils import check_det_dataset, load_dataset_cache_file

    images, labels = (own_data.parent / kind / "train" for kind in ("images", "labels"))
    texts = [
        "",
        "0 0.5 0.5 2 0.1",
        "7 0.5 0.5 0.1 0.1",
        "0 0.5 0.5 0.1",
        "0 a b c d",
        "-1 0.5 0.5 0.1 0.1",
        "0 .1 .1 .5 .1 .5 .5",
        "0 nan .1 .1 .1",
    ]
    for index, text in enumerate(texts):
        (labels / f"{index:05}.txt").write_text(text)
    (labels / "00010.txt").unlink()
    (images / "00011.jpg").write_bytes(b"not an image")
    (images / "00012.jpg").write_bytes(b"")
    Image.new("RGB", (5, 50)).save(images / "00013.jpg")
    ours = describe(resolve(str(own_data), "detect"), Job("yolo11n.pt"), seconds=60).dataset
    YOLODataset(str(images), data=check_det_dataset(str(own_data)), augment=False)
    _, missing, empty, corrupt, total = load_dataset_cache_file(labels.with_suffix(".cache"))["results"]
    assert (ours.missing_labels, ours.empty_labels, ours.corrupt, ours.train_images) == (missing, empty, corrupt, total)
    assert (missing, empty, corrupt) == (1, 1, 9)


def test_the_sample_is_bounded_seeded_spread_and_has_the_densest_image(tmp_path):
    data = generate(tmp_path, train=1, val=1, width=32)
    for index in range(1, 4000):
        os.link(tmp_path / "images/train/00000.jpg", tmp_path / f"images/train/{index:05}.jpg")
        (tmp_path / f"labels/train/{index:05}.txt").write_text("0 0.5 0.5 0.1 0.1\n" * (500 if index == 3456 else 1))
    first, second = (describe(resolve(str(data), "detect"), Job("yolo11n.pt"), seconds=60) for _ in range(2))
    numbers = [int(Path(item.path).stem) for item in first.train]
    assert first.train == second.train and len(numbers) == 1024 and 1800 < sum(numbers) / 1024 < 2200
    assert (Path(first.densest[0].path).stem, first.dataset.max_labels, first.dataset.train_images) == (
        "03456",
        500,
        4000,
    )
    assert (
        describe(resolve(str(data), "detect"), Job("yolo11n.pt", args={"fraction": 0.25})).dataset.train_images == 1000
    )


def test_class_folders_need_no_model_or_split(tmp_path, cli):
    folder = generate(tmp_path / "classes", "classify", 60, 6, 32)
    whole = json.loads(cli("recommend", folder, "--json").out)
    assert (whole["job"]["task"], whole["dataset"]["train_images"], whole["dataset"]["classes"]) == ("classify", 60, 3)
    unsplit = json.loads(cli("recommend", folder / "train", "--model", "yolo11n-cls.pt", "--json").out)["dataset"]
    assert unsplit["train_images"] + unsplit["val_images"] == 60 and not (folder / "train_split").exists()

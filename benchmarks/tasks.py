"""Datasets for every task, from coco's images. Polygons, keypoints and rotations are made up inside its boxes."""

import os
import shutil

import numpy as np

from yolotune.inputs.yaml_file import dump

_KEYPOINTS, _CLASSES = 17, 10


def _polygon(rng, centre, size):
    corners = int(rng.integers(6, 50))  # COCO's own polygons have about 25
    angles = np.linspace(0, 2 * np.pi, corners, endpoint=False)
    radii = 1 - 0.4 * rng.random((corners, 1))
    return centre + radii * size / 2 * np.stack([np.cos(angles), np.sin(angles)], 1)


def _rotated(rng, centre, size):
    cos, sin = np.cos(angle := rng.uniform(0, np.pi)), np.sin(angle)
    return centre + np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]) * size / 3 @ np.array([[cos, sin], [-sin, cos]])


def _row(rng, labels, kind, box):
    centre, size = np.array(box[:2]), np.array(box[2:])
    if labels == "pose":
        points = (centre + size * rng.uniform(-0.5, 0.5, (_KEYPOINTS, 2))).clip(0, 1)
        values = [*box, *np.column_stack([points, rng.integers(0, 3, _KEYPOINTS)]).ravel()]
    elif labels == "detect":
        values = box
    else:
        values = (_polygon if labels == "segment" else _rotated)(rng, centre, size).clip(0, 1).ravel()
    return " ".join(f"{value:.6g}" for value in (kind, *values)) + "\n"


def _labels(original, labels, rng):
    file = original.parents[2] / "labels" / original.parent.name / f"{original.stem}.txt"
    rows = [[*map(float, line.split())] for line in file.read_text().splitlines()] if file.exists() else []
    return "".join(_row(rng, labels, kind, box) for kind, *box in rows)


def dataset(coco, work, labels, count, write=shutil.copyfile):
    """Return `data=` for `count` training images, and an eighth as many to validate, with the labels of that task.

    Beyond coco's own images they repeat, as hard links. `write` copies an image, and returns the new path.
    """
    folder = work.absolute() / f"{labels}-{count}"
    if not (folder / "complete").exists():
        shutil.rmtree(folder, ignore_errors=True)
        for split, wanted in (("train", count), ("val", min(max(16, count // 8), 512))):
            originals, rng, made = sorted((coco / "images" / split).glob("*.jpg")), np.random.default_rng(0), {}
            for index in range(wanted):
                original = originals[number := index % len(originals)]
                home = (
                    folder / split / f"kind{number % _CLASSES}" if labels == "classify" else folder / "images" / split
                )
                image = home / f"{index:06}.jpg"
                if number in made:
                    os.link(made[number][0], image)
                else:
                    home.mkdir(parents=True, exist_ok=True)
                    made[number] = write(original, image), _labels(original, labels, rng)
                if labels != "classify":
                    (folder / "labels" / split).mkdir(parents=True, exist_ok=True)
                    (folder / "labels" / split / f"{index:06}.txt").write_text(made[number][1])
        pose = {"kpt_shape": [_KEYPOINTS, 3], "flip_idx": [*range(_KEYPOINTS)]} if labels == "pose" else {}
        (folder / "data.yaml").write_text(dump({"train": "images/train", "val": "images/val", "nc": 80} | pose))
        (folder / "complete").touch()
    return folder if labels == "classify" else folder / "data.yaml"


def forget_scans(data):
    """Delete the `*.cache` files that Ultralytics has written into the dataset."""
    folder = data if data.is_dir() else data.parent
    for file in (*folder.glob("*.cache"), *folder.glob("labels/*.cache")):
        file.unlink()

"""Generates a dataset of coloured shapes, for any task."""

import random
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from yolotune.domain.job import DENSE_TASKS
from yolotune.inputs.yaml_file import dump

NAMES = ("square", "disc", "triangle")


def _label(task: str, kind: int, box: tuple[float, float, float, float]) -> list[float]:
    left, top, right, bottom = box
    if task in {"segment", "obb"}:
        return [kind, left, top, right, top, right, bottom, left, bottom]
    row = [kind, (left + right) / 2, (top + bottom) / 2, right - left, bottom - top]
    return [*row, left, top, 2, right, bottom, 2] if task == "pose" else row


def _picture(rng: random.Random, task: str, width: int, kinds: list[int], smallest: float) -> tuple[Image.Image, str]:
    height = width * 3 // 4
    patches = Image.frombytes("RGB", (16, 12), bytes(rng.randrange(20, 100) for _ in range(16 * 12 * 3)))
    image = patches.resize((width, height), Image.Resampling.BILINEAR)
    draw, rows = ImageDraw.Draw(image), []
    for kind in kinds:
        side = width * smallest * (0.3 / smallest) ** rng.random()
        x, y = rng.uniform(0, width - side), rng.uniform(0, height - side)
        colour = tuple(rng.randrange(130, 256) for _ in range(3))
        if NAMES[kind] == "triangle":
            draw.polygon([(x + side / 2, y), (x + side, y + side), (x, y + side)], colour)
        else:
            (draw.rectangle if NAMES[kind] == "square" else draw.ellipse)((x, y, x + side, y + side), colour)
        row = _label(task, kind, (x / width, y / height, (x + side) / width, (y + side) / height))
        rows.append(" ".join(f"{value:.5g}" for value in row) + "\n")
    return image, "".join(rows)


def _save_map(folder: Path, task: str, name: str, boxes: str, size: tuple[int, int]) -> None:
    """Save a semantic mask or a depth map, in which each shape fills its box.

    A mask holds classes, on a background that is ignored. A depth map holds millimetres, with a wall as the background.
    """
    values = np.full(size[::-1], 255 if task == "semantic" else 5000, np.uint8 if task == "semantic" else np.uint16)
    for kind, x, y, width, height in (map(float, row.split()) for row in boxes.splitlines()):
        rows, columns = (
            slice(round((c - s / 2) * n), round((c + s / 2) * n))
            for c, s, n in ((y, height, size[1]), (x, width, size[0]))
        )
        values[rows, columns] = kind if task == "semantic" else 1000 * (1 + kind)
    (file := folder / ("masks" if task == "semantic" else "depth") / name).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(values).save(file)


def generate(
    folder: Path, task: str = "detect", train: int = 192, val: int = 32, width: int = 320, smallest: float = 0.12
) -> Path:
    """Write the same images every time, and return what to pass as `data=`. `smallest` is a share of the width."""
    rng = random.Random(0)
    for split, count in (("train", train), ("val", val)):
        for index in range(count):
            if task == "classify":
                kinds = [index % len(NAMES)]
                home = folder / split / NAMES[kinds[0]]
            else:
                kinds = [rng.randrange(len(NAMES)) for _ in range(rng.randint(1, 4))]
                home = folder / "images" / split
            image, labels = _picture(rng, task, width, kinds, smallest)
            home.mkdir(parents=True, exist_ok=True)
            image.save(home / f"{index:05}.jpg", quality=90)
            if task in DENSE_TASKS:
                _save_map(folder, task, f"{split}/{index:05}.png", labels, image.size)
            elif task != "classify":
                (folder / "labels" / split).mkdir(parents=True, exist_ok=True)
                (folder / "labels" / split / f"{index:05}.txt").write_text(labels)
    if task == "classify":
        return folder
    spec = {"train": "images/train", "val": "images/val", "names": ["depth"] if task == "depth" else list(NAMES)}
    keypoints = {"kpt_shape": [2, 3], "flip_idx": [0, 1]} if task == "pose" else {}
    (folder / "data.yaml").write_text(dump(spec | keypoints))
    return folder / "data.yaml"

"""Ultralytics' own datasets and loaders, with and without the accelerations that work in them."""

import random
from types import SimpleNamespace

import numpy as np
import torch
from PIL import Image
from ultralytics.cfg import get_cfg
from ultralytics.data import build_yolo_dataset
from ultralytics.data.utils import check_det_dataset

from yolotune.dataset.demo import generate
from yolotune.training.accelerations.augment import Augment
from yolotune.training.accelerations.image_cache import ImageCache
from yolotune.training.accelerations.polygons import Polygons
from yolotune.training.compat import datasets, state

ATTACH = {"augment": Augment.attach, "image_cache": ImageCache.attach, "polygons": Polygons.attach}


def textured(folder, task="detect", count=24):
    """Shapes on coloured noise, in many sizes, so that a wrong pixel or a wrong image shows."""
    data, rng = generate(folder, task, count, 4, 96), np.random.default_rng(0)
    for file in sorted(folder.glob("images/*/*")):
        size = tuple(rng.integers(50, 130, 2))
        noise = Image.fromarray(rng.integers(0, 256, (12, 12, 3), np.uint8)).resize(size, Image.BICUBIC)
        Image.blend(Image.open(file).resize(size), noise, 0.6).save(file)
    return data


def dataset(data, *accelerations, task="detect", mode="train", batch=2, **args):
    facts = check_det_dataset(str(data))
    built = build_yolo_dataset(get_cfg(overrides={"imgsz": 64, "task": task} | args), facts[mode], batch, facts, mode)
    for name in accelerations:
        ATTACH[name](built, mode).turn(True)
    return built


def epochs(built, count=1, batch=4, seed=0):
    """Its batches in a shuffled order, and the random state after them."""
    with state.draws_undone() as reached:
        random.seed(seed), np.random.seed(seed)
        size, rng = len(built), np.random.default_rng(seed)
        order = np.concatenate([np.arange(size) if built.rect else rng.permutation(size) for _ in range(count)])
        batches = [built.collate_fn(datasets.items(built, part.tolist())) for part in order.reshape(-1, batch)]
    return batches, reached


def renderer():
    return Augment(SimpleNamespace(device=torch.device("cpu")))

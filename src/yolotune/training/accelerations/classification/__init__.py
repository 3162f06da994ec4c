"""Loads classification samples with less work: a validation crop that is made once, and bytes in place of floats.

torchvision's own transforms still make every random draw, and the network gets the same bits.
"""

import contextlib
import functools
from typing import Any

import cv2
import numpy as np
import torch
from PIL import Image
from torch.utils.data import default_collate

from yolotune.store.image_pack import Found
from yolotune.training.accelerations import Unavailable
from yolotune.training.accelerations.classification.byte_images import ByteImages
from yolotune.training.accelerations.shortcuts import InTheLoader, Shortcuts
from yolotune.training.compat import classification, datasets, decoding, whole_batches
from yolotune.training.compat.open_pack import OpenPack
from yolotune.training.switch import Switch
from yolotune.training.usercode.dependencies import Code, Dependencies

_OWN_TRANSFORMS = "its transforms are not the usual ones, or cache=disk is on."


def _picture(pixels: Any) -> Any:
    return Image.fromarray(cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB))


class _Samples(Shortcuts):
    """The part that runs in the loader."""

    def __init__(self, dataset: Any, steps: classification.Steps) -> None:
        super().__init__(dataset)
        self._dataset, self._crops = dataset, None
        if steps.draw_nothing:
            side = max(np.ravel(steps.on_pictures[-1].size))
            with contextlib.suppress(OSError):  # the rest needs no pack
                self._crops = OpenPack.of(classification.files_of(dataset), side, 3 * side**2)
        whole_batches.made_by(self, dataset)

    def items(self, indices: list[int]) -> list[Any]:
        dataset = self._dataset
        if not (self.in_use and (steps := classification.steps_of(dataset))):
            return [dataset[index] for index in indices]
        with decoding.lending(dataset):
            return [{"img": self._image(index, steps), "cls": dataset.samples[index][1]} for index in indices]

    def _image(self, index: int, steps: classification.Steps) -> ByteImages:
        def made() -> Any:
            return np.asarray(self._transformed(classification.decoded(self._dataset, index), steps.on_pictures))

        if self._crops and not self._dataset.cache_ram and steps.draw_nothing:
            stored = functools.partial(self._crops.get_or_make, self._dataset.samples[index][0], steps.on_pictures)
            pixels = self.take("stored", lambda: stored(lambda: Found(made(), (0, 0))).image, made)
        else:
            pixels = made()
        image = torch.from_numpy(np.stack(cv2.split(pixels)))
        for step in steps.on_tensors:
            image = step(image)
        return ByteImages.of(image)

    def _transformed(self, pixels: Any, steps: list[Any]) -> Any:
        if steps and classification.is_random_crop(steps[0]):
            picture, steps = self._cropped(pixels, steps[0]), steps[1:]
        else:
            picture = _picture(pixels)
        for step in steps:
            picture = classification.with_fast_shifts(step, picture, functools.partial(self.take, "shift"))
        return picture

    def _cropped(self, pixels: Any, crop: Any) -> Any:
        """Crop first, and convert only that part for Pillow."""
        top, left, height, width = crop.get_params(torch.empty(0, *pixels.shape[:2]), crop.scale, crop.ratio)
        part = pixels[top : top + height, left : left + width]
        return self.take(
            "crop",
            lambda: _picture(part).resize(crop.size[::-1], Image.Resampling.BILINEAR),
            lambda: classification.cropped(crop, _picture(pixels), (top, left, height, width)),
        )

    def collate(self, items: list[Any]) -> Any:
        if not all(isinstance(item["img"], ByteImages) for item in items):
            return default_collate(items)
        batch = default_collate([item | {"img": item["img"].raw} for item in items])
        return batch | {"img": ByteImages.of(batch["img"])}


class Classification(InTheLoader):
    results = "images"

    @staticmethod
    def attach(dataset: Any, mode: str) -> Switch | None:
        if not classification.reads_by_a_method(dataset):
            raise Unavailable(f"{type(dataset).__name__} loads its images in its own way.")
        if reason := Dependencies(lambda: classification.code_of_a_sample(dataset)).reason():
            raise Unavailable(reason)
        return _Samples(dataset, steps) if (steps := classification.steps_of(dataset)) else None

    def depends_on(self) -> list[Code]:
        return [code for dataset in self.datasets() for code in classification.code_of_a_sample(dataset)]

    def unavailable(self) -> str | None:
        return None if self.shortcuts() else _OWN_TRANSFORMS

    def after_callbacks(self, trainer: Any, event: str) -> None:
        super().after_callbacks(trainer, event)
        if not datasets.gives_our_samples(trainer.train_loader):
            self.fallback_reason = "the loader reads or collates its samples in your own way."
        else:
            self.fallback_reason = None if classification.steps_of(self.datasets()[0]) else _OWN_TRANSFORMS

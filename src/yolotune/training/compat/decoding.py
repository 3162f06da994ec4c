"""Serves a dataset's images from a pack of decoded ones, and updates the mosaic buffer as Ultralytics does."""

import abc
import contextlib
import copy
import functools
import math
import os
import time
import zlib
from collections.abc import Iterator
from statistics import fmean
from typing import Any

import numpy as np
from ultralytics.data import base

from yolotune.dataset.inspection import image_size
from yolotune.store.image_pack import Found
from yolotune.training.compat import classification, datasets
from yolotune.training.compat.open_pack import OpenPack, some_of
from yolotune.training.overrides import override
from yolotune.training.seams import diverted, replaced
from yolotune.training.switch import Switch
from yolotune.training.usercode.dependencies import Code, Dependencies

_ON_THE_DATASET = "_yolotune_loading"
_GOLDEN = 0.6180339887  # its multiples spread evenly over any run of indices


def code_of_loading(dataset: Any) -> list[Code]:
    if datasets.is_of_classes(dataset):
        return [Code(dataset, ["imread"]), Code(dataset, ["__getitem__"], alone=True)]
    return [Code(dataset, ["load_image"])]


def _decoding(dataset: Any) -> tuple[Any, ...]:
    """Return the options that affect the decoded pixels. A script may change any of them during a run."""
    load = type(dataset).load_image
    by_split = load is not base.BaseDataset.load_image and dataset.augment  # the semantic task resizes by split
    return load.__qualname__, load.__defaults__, dataset.imgsz, dataset.cv2_flag, by_split


def _keep_for_mosaic(dataset: Any, index: int, loaded: tuple[Any, ...]) -> None:
    """Put a decoded image in the mosaic buffer, as Ultralytics' `load_image` does."""
    if dataset.augment:
        dataset.ims[index], dataset.im_hw0[index], dataset.im_hw[index] = loaded
        dataset.buffer.append(index)
        if len(dataset.buffer) >= max(2, dataset.max_buffer_length):
            oldest = dataset.buffer.pop(0)
            dataset.ims[oldest] = dataset.im_hw0[oldest] = dataset.im_hw[oldest] = None


def why_not_packed(dataset: Any) -> str | None:
    if not (isinstance(dataset, base.BaseDataset) or classification.reads_by_a_method(dataset)):
        return f"{type(dataset).__name__} loads its images in its own way."
    if reason := Dependencies(lambda: code_of_loading(dataset)).reason():
        return reason
    cache = datasets.cache_in_effect(dataset)
    return None if cache == "none" else f"cache={cache} already holds the images."


class Packed(abc.ABC):
    """Replaces the method that loads one dataset's images, and reads from the pack while any of its switches is on."""

    def __init__(self, dataset: Any, opened: OpenPack) -> None:
        self._dataset, self.opened = dataset, opened
        self.switches: dict[str, Switch] = {}
        self.share = 1.0
        """The share of the images to pack. A trial's sample would all fit, even where the real dataset does not."""
        self._lending = False

    def _is_held(self, number: int) -> bool:
        return number * _GOLDEN % 1 < self.share

    def _is_wanted(self, number: int) -> bool:
        if self.opened.is_given_up.on:
            self.opened.pack.close()
        return any(switch.on for switch in self.switches.values()) and self._is_held(number)

    def must_be_copied(self, image: Any) -> bool:
        return not (image.flags.writeable or (self._lending and not self.opened.is_given_up.on))

    @abc.abstractmethod
    def both_ways(self, index: int) -> tuple[Any, Any]:
        """Load an image from its file and from the pack. Return both results, each with any state that it changes."""

    @abc.abstractmethod
    def fill(self, share: float) -> None:
        """Put this share of the images in the pack, as the real job's first epoch does."""


class PackedReading(Packed):
    """A classification dataset's `imread`. Its images are kept whole, as each epoch crops them anew."""

    def __init__(self, dataset: Any) -> None:
        files = classification.files_of(dataset)
        sizes = (math.prod(image_size(file)) for file in some_of(files))
        super().__init__(dataset, OpenPack.of(files, "whole", 3 * fmean(sizes)))

    def __call__(self, f: str) -> Any:
        if not self._is_wanted(_number_of(f)):
            return type(self._dataset).imread(f)
        return np.array(image) if self.must_be_copied(image := self._read(f)) else image

    def _read(self, file: str) -> Any:
        def make() -> Found:
            if (image := type(self._dataset).imread(file)) is None:
                raise FileNotFoundError(f"{file} cannot be read as an image")
            return Found(image, image.shape[:2])

        return self.opened.get_or_make(file, "whole", make).image

    def both_ways(self, index: int) -> tuple[Any, Any]:
        self._read(file := datasets.image_files(self._dataset, index)[0])
        return type(self._dataset).imread(file), self._read(file)

    def fill(self, share: float) -> None:
        self.share = share
        for file in classification.files_of(self._dataset):
            if self._is_held(_number_of(file)):
                self._read(file)


def _number_of(file: str) -> int:
    return zlib.crc32(os.fsencode(file))


class _BufferedImages(list[Any]):
    """A dataset's `ims`. It may hold lent, read-only images, and gives a copy of one to whoever has not borrowed it."""

    def __init__(self, images: list[Any], loading: Packed) -> None:
        super().__init__(images)
        self._loading = loading

    def __getitem__(self, index: Any) -> Any:
        image = super().__getitem__(index)
        if isinstance(image, np.ndarray) and self._loading.must_be_copied(image):
            image = self[index] = np.array(image)
        return image

    def __deepcopy__(self, memo: Any) -> list[Any]:
        return copy.deepcopy(list(self), memo)


class PackedLoading(Packed):
    """Any other dataset's `load_image`, which also resizes the image and keeps it for mosaic."""

    def __init__(self, dataset: Any) -> None:
        image_bytes = dataset.channels * max(np.ravel(dataset.imgsz)) ** 2
        super().__init__(dataset, OpenPack.of(dataset.im_files, dataset.imgsz, image_bytes))
        dataset.ims = _BufferedImages(dataset.ims, self)

    def __call__(self, i: int, *args: Any, **options: Any) -> Any:
        dataset, index = self._dataset, i  # callers may pass it by Ultralytics' name
        if self._is_wanted(index) and not (args or options) and dataset.ims[index] is None and dataset.cache != "ram":
            image, *shapes = self.load(index)
        else:
            image, *shapes = type(dataset).load_image(dataset, index, *args, **options)
        if self.must_be_copied(image):
            image = np.array(image)
            if dataset.im_hw0[index] is not None:  # it is in the mosaic buffer
                dataset.ims[index] = image
        return image, *shapes

    def load(self, index: int) -> Any:
        dataset, decoded = self._dataset, []

        def plain() -> Found:
            decoded.extend(type(dataset).load_image(dataset, index))
            return Found(*decoded[:2])

        if os.path.exists(dataset.npy_files[index]):  # Ultralytics may read this in place of the image
            found = plain()
        else:
            found = self.opened.get_or_make(dataset.im_files[index], _decoding(dataset), plain)
        loaded = *found, found.image.shape[:2]
        if not decoded:
            _keep_for_mosaic(dataset, index, loaded)
        return loaded

    def both_ways(self, index: int) -> tuple[Any, Any]:
        dataset, outcomes = self._dataset, []
        for load in (functools.partial(type(dataset).load_image, dataset), self.load, self.load):
            with datasets.buffer_kept(dataset):
                dataset.ims[index] = None
                outcomes.append((load(index), list(dataset.buffer), dataset.im_hw0[index], dataset.im_hw[index]))
        return outcomes[0], outcomes[-1]

    def fill(self, share: float) -> None:
        self.share = share
        with datasets.buffer_kept(self._dataset):
            for index in filter(self._is_held, range(len(self._dataset))):
                self._dataset.ims[index] = None
                self.load(index)


def loading_of(dataset: Any) -> Packed | None:
    return getattr(dataset, _ON_THE_DATASET, None)


def attached_to(dataset: Any) -> Packed:
    if not (loading := loading_of(dataset)):
        method, kind = ("imread", PackedReading) if datasets.is_of_classes(dataset) else ("load_image", PackedLoading)
        override(dataset, method, loading := kind(dataset))
        override(dataset, _ON_THE_DATASET, loading)
    return loading


@contextlib.contextmanager
def lending(dataset: Any, allowed: bool = True) -> Iterator[None]:
    """Return packed images read-only and without a copy, inside the block."""
    loading = loading_of(dataset)
    with replaced(loading, "_lending", allowed) if loading else contextlib.nullcontext():
        yield


@contextlib.contextmanager
def timed() -> Iterator[list[float]]:
    """Collect the decoding time of each image that is read inside the block. Use it only in a trial's process."""
    seconds = []

    def timed_read(read: Any, *args: Any, **options: Any) -> Any:
        start = time.perf_counter()
        image = read(*args, **options)
        seconds.append(time.perf_counter() - start)
        return image

    with diverted(base, "imread", timed_read):
        yield seconds

"""Serves a dataset's `load_image` from a pack of decoded images, and updates the mosaic buffer as Ultralytics does."""

import contextlib
import functools
import os
import platform
import sys
import threading
import time
import weakref
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any, ClassVar

import cv2
import numpy as np
import PIL
import ultralytics
from PIL import ImageFile
from ultralytics.data import base

from yolotune.domain import records
from yolotune.inputs import upstream
from yolotune.probe.cgroup import Cgroups
from yolotune.probe.memory import probe_memory
from yolotune.probe.storage import probe_storage
from yolotune.store import packs
from yolotune.store.image_pack import Pack, Source
from yolotune.training.compat import datasets
from yolotune.training.seams import diverted, replaced
from yolotune.training.switch import SharedBytes, Switch
from yolotune.training.usercode.dependencies import Code, Dependencies

_GOLDEN = 0.6180339887  # its multiples spread evenly over any run of indices
_OPENING = threading.Lock()
_PLUGINS = ("pi_heif", "pillow_heif", "pillow_avif")
_real_folder = functools.lru_cache(4096)(os.path.realpath)


def _real_path(file: str) -> str:
    folder, name = os.path.split(file)
    return os.path.realpath(file) if os.path.islink(file) else os.path.join(_real_folder(folder), name)


def code_of_loading(dataset: Any) -> list[Code]:
    return [Code(dataset, ["load_image"])]


def _decoders() -> str:
    """Return a hash of the versions and builds of the code that decodes images."""
    plugins = sorted(
        f"{name} {getattr(sys.modules[name], '__version__', '')}" for name in _PLUGINS if name in sys.modules
    )
    builds = ultralytics.__version__, cv2.getBuildInformation(), PIL.__version__, platform.machine()
    return records.digest(builds, plugins, upstream.unrecorded_files())


def _decoding(dataset: Any) -> str:
    """Describe the options that affect the decoded pixels. A script may change any of them during a run."""
    load = type(dataset).load_image
    by_split = load is not base.BaseDataset.load_image and dataset.augment  # the semantic task resizes by split
    switches = cv2.useOptimized(), cv2.ipp.useIPP(), ImageFile.LOAD_TRUNCATED_IMAGES
    return repr((load.__qualname__, load.__defaults__, dataset.imgsz, dataset.cv2_flag, by_split, switches))


def _keep_for_mosaic(dataset: Any, index: int, loaded: tuple[Any, ...]) -> None:
    """Put a decoded image in the mosaic buffer, as Ultralytics' `load_image` does."""
    if dataset.augment:
        dataset.ims[index], dataset.im_hw0[index], dataset.im_hw[index] = loaded
        dataset.buffer.append(index)
        if len(dataset.buffer) >= max(2, dataset.max_buffer_length):
            oldest = dataset.buffer.pop(0)
            dataset.ims[oldest] = dataset.im_hw0[oldest] = dataset.im_hw[oldest] = None


def why_not_packed(dataset: Any) -> str | None:
    if not isinstance(dataset, base.BaseDataset):
        return f"{type(dataset).__name__} does not resize its images as it loads them."
    if reason := Dependencies(lambda: code_of_loading(dataset)).reason():
        return reason
    return f"cache={dataset.cache} already holds the images." if dataset.cache in {"ram", "disk"} else None


class OpenPack:
    """An open pack and this run's state for it. Both splits, and batches from workers, find it through `by_folder`."""

    by_folder: ClassVar["weakref.WeakValueDictionary[Path, OpenPack]"] = weakref.WeakValueDictionary()

    def __init__(self, dataset: Any, folder: Path) -> None:
        if (disk := probe_storage(folder)).remote:
            raise OSError(f"{folder} is on {disk.kind} storage, where another machine may write to it unseen")
        files = dataset.im_files[:: max(1, len(dataset.im_files) // 32)]
        wanted = len(dataset) * dataset.channels * max(np.ravel(dataset.imgsz)) ** 2
        self.ram = probe_memory(Cgroups(), os.environ).available_bytes
        self.pack: Pack = packs.open_pack(folder, wanted, len(dataset) * fmean(map(os.path.getsize, files)), self.ram)
        self.checked = SharedBytes(self.pack.checked_bytes)
        self.is_read_ahead = False
        self.is_given_up = Switch()

    def give_up(self) -> None:
        """Delete the pack's file.

        The space is freed once each process closes it, which a worker does at its next image.
        """
        self.is_given_up.turn(True)
        self.pack.delete()

    @classmethod
    def of(cls, dataset: Any) -> "OpenPack":
        _real_folder.cache_clear()  # a link may have been moved since this process's last run
        folder = packs.folder_for(Path(_real_path(dataset.im_files[0])), dataset.imgsz, _decoders())
        with _OPENING:
            if not (opened := cls.by_folder.get(folder)):
                opened = cls.by_folder[folder] = cls(dataset, folder)
        return opened


class PackedLoading:
    """Replaces one dataset's `load_image`, and reads from the pack while any of its switches is on."""

    def __init__(self, dataset: Any) -> None:
        self._dataset, self.opened = dataset, OpenPack.of(dataset)
        self.switches: dict[str, Switch] = {}
        self.share = 1.0
        """The share of the images to pack. A trial's sample would all fit, even where the real dataset does not."""
        self._lending = False

    @classmethod
    def attached_to(cls, dataset: Any) -> "PackedLoading":
        if not isinstance(dataset.load_image, cls):
            dataset.load_image = cls(dataset)
        loading: PackedLoading = dataset.load_image
        return loading

    def __call__(self, i: int, *args: Any, **options: Any) -> Any:
        dataset, index = self._dataset, i  # callers may pass it by Ultralytics' name
        if self.opened.is_given_up.on:
            self.opened.pack.close()
        wanted = any(switch.on for switch in self.switches.values()) and self._is_held(index)
        if wanted and not (args or options) and dataset.ims[index] is None and dataset.cache != "ram":
            image, *shapes = self.load(index)
        else:
            image, *shapes = type(dataset).load_image(dataset, index, *args, **options)
        if not (image.flags.writeable or (self._lending and not self.opened.is_given_up.on)):
            image = np.array(image)
            if dataset.ims[index] is not None:
                dataset.ims[index] = image
        return image, *shapes

    def load(self, index: int) -> Any:
        dataset, pack, checked = self._dataset, self.opened.pack, self.opened.checked.values
        plain = functools.partial(type(dataset).load_image, dataset, index)
        if self.opened.is_given_up.on:
            return plain()
        if os.path.exists(dataset.npy_files[index]):  # Ultralytics may read this in place of the image
            return plain()
        try:
            source = Source.of(_real_path(dataset.im_files[index]), _decoding(dataset))
        except OSError:
            return plain()
        if not (found := pack.get(source, checked)):
            image, source_shape, _ = loaded = plain()
            pack.put(source, image, source_shape, checked)
            return loaded
        _keep_for_mosaic(dataset, index, loaded := (found.image, found.source_shape, found.image.shape[:2]))
        return loaded

    def both_ways(self, index: int) -> tuple[Any, Any]:
        """Load an image from its file and from the pack. Return both results, each with the mosaic buffer's state."""
        dataset, outcomes = self._dataset, []
        for load in (functools.partial(type(dataset).load_image, dataset), self.load, self.load):
            with datasets.buffer_kept(dataset):
                dataset.ims[index] = None
                outcomes.append((load(index), list(dataset.buffer), dataset.im_hw0[index], dataset.im_hw[index]))
        return outcomes[0], outcomes[-1]

    def fill(self, share: float) -> None:
        """Put this share of the images in the pack, as the real job's first epoch does."""
        self.share = share
        with datasets.buffer_kept(self._dataset):
            for index in filter(self._is_held, range(len(self._dataset))):
                self._dataset.ims[index] = None
                self.load(index)

    def _is_held(self, index: int) -> bool:
        return index * _GOLDEN % 1 < self.share


def loading_of(dataset: Any) -> PackedLoading | None:
    return found if isinstance(found := getattr(dataset, "load_image", None), PackedLoading) else None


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

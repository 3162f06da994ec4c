"""Gives a dataset's `load_image` its pixels from a pack, and leaves it the mosaic buffer to keep."""

import contextlib
import functools
import os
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
from ultralytics.data import base

from yolotune.dataset import packs
from yolotune.dataset.pack import Pack, Source
from yolotune.inputs import installed
from yolotune.probe.cgroup import Cgroups
from yolotune.probe.memory import probe_memory
from yolotune.probe.storage import probe_storage
from yolotune.training.compat import datasets, is_own, replaced
from yolotune.training.switch import SharedBytes, Switch

_GOLDEN = 0.6180339887  # its multiples spread evenly over any run of indices
_real_folder = functools.lru_cache(4096)(os.path.realpath)


def _real_path(file: str) -> str:
    folder, name = os.path.split(file)
    return os.path.realpath(file) if os.path.islink(file) else os.path.join(_real_folder(folder), name)


def why_not_packed(dataset: Any) -> str | None:
    if not isinstance(dataset, base.BaseDataset):
        return f"{type(dataset).__name__} does not resize its images as it loads them."
    if not (isinstance(dataset.load_image, PackedLoading) or is_own(dataset.load_image)) or not is_own(base.imread):
        return "the dataset loads its images in its own way."
    return f"cache={dataset.cache} already holds the images." if dataset.cache in {"ram", "disk"} else None


class OpenPack:
    """A pack, and what this run knows of it. Its splits, and the batches that its workers send, find it here."""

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

    @classmethod
    def of(cls, dataset: Any) -> "OpenPack":
        _real_folder.cache_clear()  # a link may have been moved since this process's last run
        decoders = f"{ultralytics.__version__} {cv2.__version__} {PIL.__version__}"
        decoders += "".join(installed.changed_files().values())  # a fork may decode in another way
        folder = packs.folder_for(Path(_real_path(dataset.im_files[0])), dataset.imgsz, decoders)
        return cls.by_folder.get(folder) or cls.by_folder.setdefault(folder, cls(dataset, folder))


class PackedLoading:
    """Stands in for one dataset's `load_image`, while any of its switches is on."""

    def __init__(self, dataset: Any) -> None:
        self._dataset, self.opened = dataset, OpenPack.of(dataset)
        self.switches: dict[str, Switch] = {}
        self.share = 1.0
        """Of the images. A burst's few would all fit, where the real job's do not."""
        self._lending = False

    @classmethod
    def attached_to(cls, dataset: Any) -> "PackedLoading":
        if not isinstance(dataset.load_image, cls):
            dataset.load_image = cls(dataset)
        loading: PackedLoading = dataset.load_image
        return loading

    def __call__(self, index: int, *args: Any, **options: Any) -> Any:
        dataset = self._dataset
        wanted = any(switch.on for switch in self.switches.values()) and self._is_held(index)
        if wanted and not (args or options) and dataset.ims[index] is None:
            image, *shapes = self.load(index)
        else:
            image, *shapes = type(dataset).load_image(dataset, index, *args, **options)
        if not (image.flags.writeable or self._lending):
            image = np.array(image)
            if dataset.ims[index] is not None:
                dataset.ims[index] = image
        return image, *shapes

    def load(self, index: int) -> Any:
        dataset, pack, checked = self._dataset, self.opened.pack, self.opened.checked.values
        plain = functools.partial(type(dataset).load_image, dataset, index)
        if os.path.exists(dataset.npy_files[index]):  # which Ultralytics may read in the image's place
            return plain()
        try:
            decoding = f"{type(dataset).load_image.__qualname__} {dataset.imgsz} {dataset.cv2_flag}"
            if type(dataset).load_image is not base.BaseDataset.load_image:  # semantic's resizes by the split
                decoding += f" {dataset.augment}"
            source = Source.of(_real_path(dataset.im_files[index]), decoding)
        except OSError:
            return plain()
        if not (found := pack.get(source, checked)):
            image, source_shape, _ = loaded = plain()
            pack.put(source, image, source_shape, checked)
            return loaded
        with replaced(base, "imread", lambda *args, **options: found.image):
            plain()
        loaded = found.image, found.source_shape, found.image.shape[:2]
        if dataset.ims[index] is not None:
            dataset.ims[index], dataset.im_hw0[index], dataset.im_hw[index] = loaded
        return loaded

    def both_ways(self, index: int) -> tuple[Any, Any]:
        """What loading gives and leaves in the mosaic buffer: from the file, and from the pack once it is there."""
        dataset, outcomes = self._dataset, []
        for load in (functools.partial(type(dataset).load_image, dataset), self.load, self.load):
            with datasets.buffer_kept(dataset):
                dataset.ims[index] = None
                outcomes.append((load(index), list(dataset.buffer), dataset.im_hw0[index], dataset.im_hw[index]))
        return outcomes[0], outcomes[-1]

    def fill(self, share: float) -> None:
        """As the real job's first epoch does."""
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
    """Inside, packed images come without a copy, and cannot be written to."""
    loading = loading_of(dataset)
    with replaced(loading, "_lending", allowed) if loading else contextlib.nullcontext():
        yield


@contextlib.contextmanager
def timed() -> Iterator[list[float]]:
    """The seconds that each image which is read inside takes to decode."""
    read, seconds = base.imread, []

    def timed_read(*args: Any, **options: Any) -> Any:
        start = time.perf_counter()
        image = read(*args, **options)
        seconds.append(time.perf_counter() - start)
        return image

    with replaced(base, "imread", timed_read):
        yield seconds

"""The pack of decoded images that a run has open."""

import functools
import os
import platform
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean
from typing import ClassVar

import cv2
import PIL
import ultralytics
from PIL import ImageFile

from yolotune.domain import records
from yolotune.inputs import upstream
from yolotune.probe.cgroup import Cgroups
from yolotune.probe.memory import probe_memory
from yolotune.probe.storage import probe_storage
from yolotune.store import packs
from yolotune.store.image_pack import Found, Pack, Source
from yolotune.training.switch import SharedBytes, Switch

_OPENING = threading.Lock()
_PLUGINS = ("pi_heif", "pillow_heif", "pillow_avif")
_real_folder = functools.lru_cache(4096)(os.path.realpath)


def _real_path(file: str) -> str:
    folder, name = os.path.split(file)
    return os.path.realpath(file) if os.path.islink(file) else os.path.join(_real_folder(folder), name)


def decoders() -> str:
    """Return a hash of the versions and builds of the code that decodes images."""
    plugins = sorted(
        f"{name} {getattr(sys.modules[name], '__version__', '')}" for name in _PLUGINS if name in sys.modules
    )
    builds = ultralytics.__version__, cv2.getBuildInformation(), PIL.__version__, platform.machine()
    return records.digest(builds, plugins, upstream.unrecorded_files())


def some_of(files: Sequence[str]) -> Sequence[str]:
    return files[:: max(1, len(files) // 32)]


class OpenPack:
    """An open pack and this run's state for it. Both splits, and batches from workers, find it through `by_folder`."""

    by_folder: ClassVar["weakref.WeakValueDictionary[Path, OpenPack]"] = weakref.WeakValueDictionary()

    def __init__(self, files: Sequence[str], image_bytes: float, folder: Path) -> None:
        if (disk := probe_storage(folder)).remote:
            raise OSError(f"{folder} is on {disk.kind} storage, where another machine may write to it unseen")
        self.ram = probe_memory(Cgroups(), os.environ).available_bytes
        file_bytes = fmean(map(os.path.getsize, some_of(files)))
        self.pack: Pack = packs.open_pack(folder, len(files) * image_bytes, len(files) * file_bytes, self.ram)
        self.checked = SharedBytes(self.pack.checked_bytes)
        self.is_read_ahead = False
        self.is_given_up = Switch()

    @classmethod
    def of(cls, files: Sequence[str], imgsz: object, image_bytes: float) -> "OpenPack":
        _real_folder.cache_clear()  # a link may have been moved since this process's last run
        folder = packs.folder_for(Path(_real_path(files[0])), imgsz, decoders())
        with _OPENING:
            if not (opened := cls.by_folder.get(folder)):
                opened = cls.by_folder[folder] = cls(files, image_bytes, folder)
        return opened

    def give_up(self) -> None:
        """Delete the pack's file.

        The space is freed once each process closes it, which a worker does at its next image.
        """
        self.is_given_up.turn(True)
        self.pack.delete()

    def get_or_make(self, file: str, how: object, make: Callable[[], Found]) -> Found:
        """Return the file's image from the pack, or make it and store it. `how` is all else that decides its pixels."""
        if self.is_given_up.on:
            self.pack.close()
            return make()
        switches = cv2.useOptimized(), cv2.ipp.useIPP(), ImageFile.LOAD_TRUNCATED_IMAGES  # a script may turn them
        try:
            source = Source.of(_real_path(file), repr((how, switches)))
        except OSError:
            return make()
        if not (found := self.pack.get(source, self.checked.values)):
            self.pack.put(source, *(found := make()), self.checked.values)
        return found

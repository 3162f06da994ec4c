"""Finds, opens and evicts packs of decoded images, and limits their total size."""

import contextlib
import os
import shutil
import weakref
from pathlib import Path

from yolotune.domain import records
from yolotune.knobs.costs.images import PACK_SPARE_DISK, pack_room
from yolotune.store import folders, locks
from yolotune.store.folders import image_cache_bound
from yolotune.store.image_pack import VERSION, Pack, is_usable

FILE = "images.pack"


def home() -> Path:
    return folders.place("images")


def dataset_of(image: Path) -> Path:
    """Return the image's dataset folder: the parent of `images`, or else the parent of the image's own folder."""
    return next((folder for folder in image.parents if folder.name == "images"), image.parent).parent


def _size(folder: Path) -> int:
    with contextlib.suppress(OSError):
        return (folder / FILE).stat().st_size
    return 0


def remove(folder: Path) -> bool:
    """Delete the pack's folder unless a job is using it. Return whether it was deleted."""
    with contextlib.suppress(OSError), locks.claimed(folder):
        shutil.rmtree(folder)
        return True
    return False


def _others(parent: Path, own: Path | None = None) -> list[Path]:
    """Return the folders of all packs but `own`, least recently used first."""
    return [file.parent for file in sorted(parent.glob(f"*/{FILE}"), key=_last_used) if file.parent != own]


def still_short_after_eviction(wanted: int, folder: Path) -> bool:
    """Remove idle packs until the folder's disk has `wanted` bytes free.

    Return True if the packs are on that disk and it is still short of space.
    """

    def is_short() -> bool:
        return (
            shutil.disk_usage(folder).free < wanted and home().exists() and home().stat().st_dev == folder.stat().st_dev
        )

    for each in _others(home()) if is_short() else ():
        if is_short():
            remove(each)
    return is_short()


def _left_by_the_others(own: Path, wanted: float) -> float:
    """Return the bytes that the other packs leave under the cache's size limit.

    First remove the least recently used packs to make room for `wanted` bytes, and any pack that is no longer usable.
    """
    others = _others(own.parent, own)
    left = image_cache_bound() - sum(map(_size, others))
    for folder in others:
        if left < wanted or not is_usable(folder / FILE):
            left += _size(folder) * remove(folder)
    return left


def _last_used(file: Path) -> float:
    with contextlib.suppress(OSError):
        return file.parent.stat().st_mtime
    return 0.0


def folder_for(image: Path, imgsz: object, decoders: str) -> Path:
    """Return the folder of this image's pack. For a trial's copies of images, it is in the trial's scratch folder."""
    dataset, scratch = dataset_of(image), os.environ.get("YOLOTUNE_SCRATCH")
    parent = Path(scratch, "images") if scratch and image.is_relative_to(scratch) else home()
    return parent / f"{dataset.name[:40]}-{imgsz}-{records.digest(str(dataset), decoders, VERSION)[:8]}"


def open_pack(folder: Path, wanted: float, source_bytes: float, ram: int) -> Pack:
    """Open a pack for `wanted` bytes of decoded images, whose files take `source_bytes`.

    Other jobs cannot remove it for as long as the returned object lives.
    """
    held = contextlib.ExitStack()
    held.enter_context(locks.using(folder, create=True))
    os.utime(folder)
    bound = _left_by_the_others(folder, min(wanted, pack_room(image_cache_bound(), wanted, source_bytes, ram)))
    pack = Pack(folder / FILE, pack_room(bound, wanted, source_bytes, ram), PACK_SPARE_DISK)
    weakref.finalize(pack, held.close)
    return pack

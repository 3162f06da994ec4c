"""Where packs of decoded images live, and the bound on all of them together."""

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
    """The folder above `images`, which a dataset's splits share, or else the one above the image's own."""
    return next((folder for folder in image.parents if folder.name == "images"), image.parent).parent


def _size(folder: Path) -> int:
    with contextlib.suppress(OSError):
        return (folder / FILE).stat().st_size
    return 0


def remove(folder: Path) -> bool:
    """Unless a job is using it."""
    with contextlib.suppress(OSError), locks.claimed(folder):
        shutil.rmtree(folder)
        return True
    return False


def _others(parent: Path, own: Path | None = None) -> list[Path]:
    """The folders of the packs, with those that have gone unused for longest first."""
    return [file.parent for file in sorted(parent.glob(f"*/{FILE}"), key=_last_used) if file.parent != own]


def make_room(wanted: int, folder: Path) -> bool:
    """Removes idle packs until the folder's disk has so many bytes free. Returns whether it still has not."""

    def is_short() -> bool:
        return (
            shutil.disk_usage(folder).free < wanted and home().exists() and home().stat().st_dev == folder.stat().st_dev
        )

    for each in _others(home()) if is_short() else ():
        if is_short():
            remove(each)
    return is_short()


def _left_by_the_others(own: Path, wanted: float) -> float:
    """Of the bound. To make room, the packs that have gone unused for longest are removed.

    So are those of another version.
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
    """A trial's own copies of images go with its scratch folder, and so does their pack."""
    dataset, scratch = dataset_of(image), os.environ.get("YOLOTUNE_SCRATCH")
    parent = Path(scratch, "images") if scratch and image.is_relative_to(scratch) else home()
    return parent / f"{dataset.name[:40]}-{imgsz}-{records.digest(str(dataset), decoders, VERSION)[:8]}"


def open_pack(folder: Path, wanted: float, source_bytes: float, ram: int) -> Pack:
    """For `wanted` bytes of images, whose files take `source_bytes`. Others leave it alone for as long as it lives."""
    held = contextlib.ExitStack()
    held.enter_context(locks.using(folder, create=True))
    os.utime(folder)
    bound = _left_by_the_others(folder, min(wanted, pack_room(image_cache_bound(), wanted, source_bytes, ram)))
    pack = Pack(folder / FILE, pack_room(bound, wanted, source_bytes, ram), PACK_SPARE_DISK)
    weakref.finalize(pack, held.close)
    return pack

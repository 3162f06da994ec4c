"""Where packs of decoded images live, and the bound on all of them together."""

import contextlib
import os
import shutil
import weakref
from pathlib import Path

from yolotune import storage
from yolotune.cost.images import PACK_SPARE_DISK, pack_room
from yolotune.dataset.pack import VERSION, Pack
from yolotune.dataset.staging.readers import folder_lock
from yolotune.inputs.limits import image_cache_bound

FILE = "images.pack"


def home() -> Path:
    return storage.cache_dir() / "images"


def dataset_of(image: Path) -> Path:
    """The folder above `images`, which a dataset's splits share, or else the one above the image's own."""
    return next((folder for folder in image.parents if folder.name == "images"), image.parent).parent


def _size(folder: Path) -> int:
    with contextlib.suppress(OSError):
        return (folder / FILE).stat().st_size
    return 0


def remove(folder: Path) -> bool:
    """Unless a job is using it. Windows has no such lock, and refuses by itself to delete an open file."""
    with contextlib.suppress(OSError), folder_lock(folder, shared=False) as busy:
        if not busy:
            (folder / FILE).unlink(missing_ok=True)
            shutil.rmtree(folder)
            return True
    return False


def _left_by_the_others(own: Path, wanted: float) -> float:
    """Of the bound. To make room, the packs that have gone unused for longest are removed."""
    others = sorted((each for each in own.parent.glob(f"*/{FILE}") if each.parent != own), key=_last_used)
    left = image_cache_bound() - sum(_size(each.parent) for each in others)
    for folder in (each.parent for each in others):
        if left < wanted:
            left += _size(folder) * remove(folder)
    return left


def _last_used(file: Path) -> float:
    with contextlib.suppress(OSError):
        return file.parent.stat().st_mtime
    return 0.0


def folder_for(image: Path, imgsz: object, decoders: str) -> Path:
    """A burst's own copies of images go with its scratch folder, and so does their pack."""
    dataset, scratch = dataset_of(image), os.environ.get("YOLOTUNE_SCRATCH")
    parent = Path(scratch, "images") if scratch and image.is_relative_to(scratch) else home()
    return parent / f"{dataset.name[:40]}-{imgsz}-{storage.digest(str(dataset), decoders, VERSION)[:8]}"


def open_pack(folder: Path, wanted: float, source_bytes: float, ram: int) -> Pack:
    """For `wanted` bytes of images, whose files take `source_bytes`. Others leave it alone for as long as it lives."""
    folder.mkdir(parents=True, exist_ok=True, mode=0o700)
    held = contextlib.ExitStack()
    held.enter_context(folder_lock(folder, shared=True))
    os.utime(folder)
    bound = _left_by_the_others(folder, min(wanted, pack_room(image_cache_bound(), wanted, source_bytes, ram)))
    pack = Pack(folder / FILE, pack_room(bound, wanted, source_bytes, ram), PACK_SPARE_DISK)
    weakref.finalize(pack, _release, held, os.getpid())
    return pack


def _release(held: contextlib.ExitStack, owner: int) -> None:
    if os.getpid() == owner:  # a forked worker shares the lock
        held.close()

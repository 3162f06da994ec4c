"""Where the loader gets its images. Each knob that changes this says how, and everything else reads the outcome."""

from dataclasses import dataclass

from yolotune.domain.job import Context
from yolotune.domain.machine import Storage
from yolotune.domain.units import GIB

# Judgements, for the file of decoded images: what it leaves free of its disk, and its share of the free RAM.
PACK_SPARE_DISK, PACK_RAM_SHARE = 2 * GIB, 0.5
RENDERED_PIXELS = 16 * 640 * 640  # the most that `augment` works on at once


@dataclass(frozen=True)
class Images:
    """Estimates. Seconds are for one image in one process, and bytes are for the whole dataset."""

    storage: Storage
    pixels: float
    """Of one image as it is decoded."""
    read_seconds: float
    decode_seconds: float
    storage_wait_seconds: float
    """The part of loading in which a worker uses no CPU."""
    epoch_bytes: float
    """What each epoch reads, and so what the page cache would have to hold."""
    own_copy: bool = False
    """They come from a staged copy, and not from the user's files."""
    ram_bytes: float = 0
    """One rank's RAM cache."""
    disk_bytes: float = 0
    setup_seconds: float = 0
    """To prepare all of them before the first step, on the whole machine."""
    filling_seconds: float = 0
    """The part of that which the first epoch spends on filling a cache, and which a trial therefore cannot time."""
    cached_share: float = 1.0
    """Of the images, those for which such a cache has room."""
    augmenting: float = 1.0
    """The share of augmentation's cost that is left to the loader, with these images."""

    @property
    def load_seconds(self) -> float:
        return self.read_seconds + self.decode_seconds


def of_the_dataset(context: Context) -> Images:
    data = context.data
    return Images(
        storage=context.storage,
        pixels=data.mean_pixels,
        read_seconds=data.read_seconds,
        decode_seconds=data.decode_seconds,
        storage_wait_seconds=data.read_seconds,
        epoch_bytes=data.images * data.mean_file_bytes,
    )


def held_bytes(context: Context, images: Images) -> float:
    """One image as the loader holds it: resized, except for classification."""
    data, job = context.data, context.job
    resized = job.imgsz**2 * (data.aspect_ratio if job.sizing.side == "long" else 1)
    resized /= data.aspect_ratio if job.task == "semantic" else 1  # its short side gets the size
    return data.channels * (images.pixels if job.task == "classify" else resized)


def pack_room(bound: float, decoded_bytes: float, file_bytes: float, ram: float) -> float:
    """Where decoded images are larger than their files, reading them pays only from RAM."""
    return bound if decoded_bytes <= file_bytes else min(bound, PACK_RAM_SHARE * ram)

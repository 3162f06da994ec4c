"""Where the loader gets its images. Each knob that changes this says how, and everything else reads the outcome."""

from dataclasses import dataclass

from yolotune.domain.job import Context
from yolotune.domain.machine import Storage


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
    return data.channels * (images.pixels if job.task == "classify" else resized)

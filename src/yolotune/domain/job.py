"""The training job, its dataset, and the context that joins them with the machine."""

import hashlib
import json
import math
import re
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from yolotune.domain.machine import Gpu, Machine, Software, Storage
from yolotune.domain.script import Script

TASKS = ("detect", "segment", "pose", "obb", "classify", "semantic", "depth")
DENSE_TASKS = ("semantic", "depth")
"""The tasks that have a label for each pixel."""

# The Ultralytics defaults that our estimates depend on. A test compares them with the installed release.
DEFAULTS: dict[str, Any] = {
    "imgsz": 640,
    "epochs": 100,
    "batch": 16,
    "workers": 8,
    "cache": False,
    "amp": True,
    "nbs": 64,
    "optimizer": "auto",
    "close_mosaic": 10,
    "mosaic": 1.0,
    "val": True,
    "split": "val",
    "fraction": 1.0,
    "compile": False,
    "deterministic": True,
    "single_cls": False,
    "rect": False,
    "scale": 0.5,
    "fliplr": 0.5,
    "flipud": 0.0,
    "time": None,
}
IMAGE_CACHE_BOUND = 32 << 30  # bytes, for all datasets together: 35,000 images at 640 px


def trained_size(imgsz: float) -> int:
    """Return the size that YOLO trains at when asked for this one: the next multiple of its stride."""
    return 32 * math.ceil(imgsz / 32)


def buffer_length(images: int, batch: int) -> int:
    """Return how many decoded images each loader process keeps for mosaic."""
    return min(images, 8 * batch, 1000)


def fits_the_buffer(images: int, batch: int) -> bool:
    return images <= buffer_length(images, batch)


@dataclass(frozen=True)
class Job:
    model: str
    data: str | None = None
    task: str = "detect"
    imgsz: int = 640
    epochs: int = 100
    device: str | None = None
    """The device that the user named: `cpu`, `mps`, `0` or `0,1`. With None, yolotune chooses."""
    args: dict[str, Any] = field(default_factory=dict)
    """Every other Ultralytics argument that the user set."""
    trainer: str | None = None
    """A custom trainer class, as `module:Class`."""
    own_dataset: bool = False
    """Whether the user's code reads the dataset in its own way, so that a copy cannot replace it."""
    script: Script | None = None
    """A standalone script that trains in place of Ultralytics. `args` then has its settings, by the usual names."""

    @property
    def program(self) -> str:
        return "the script" if self.script else "Ultralytics"

    def spelt(self, **values: object) -> list[str]:
        """Return these settings as words of the job's own command line."""
        return self.script.flags_for(**values) if self.script else [f"{key}={value}" for key, value in values.items()]

    @property
    def reads_per_sample(self) -> int:
        """The images that are decoded for one sample. A script's mosaic keeps no buffer of recent ones."""
        return 4 if self.script and self.has_mosaic else 1

    def arg(self, name: str) -> Any:
        return self.args.get(name, DEFAULTS[name])

    @property
    def training_seconds(self) -> float | None:
        """The training time that `time=` sets, if any. Ultralytics then ignores `epochs`."""
        return 3600 * hours if (hours := self.arg("time")) else None

    def epochs_at(self, epoch_seconds: float) -> int:
        return math.ceil(self.training_seconds / epoch_seconds) if self.training_seconds else self.epochs

    def copy_name(self, root: str) -> str:
        """Return the folder name for the dataset's staged copy. Each dataset and image size gets its own."""
        key = hashlib.sha256(json.dumps([self.data, vars(self.sizing)], sort_keys=True).encode()).hexdigest()
        name = re.split(r"[/\\]", root)[-1]
        return f"{name}-{self.imgsz}-{key[:8]}"

    @property
    def sizing(self) -> "Sizing":
        if self.task == "classify":  # the smallest, narrowest random crop must still be imgsz pixels wide
            scale = self.arg("scale")
            smallest = max(0.08, 1 - scale if isinstance(scale, int | float) else scale[0])
            return Sizing(math.ceil(self.imgsz / math.sqrt(0.75 * smallest)), "short")
        return Sizing(self.imgsz, "short" if "rtdetr" in self.model.lower() or self.task == "semantic" else "long")

    @property
    def asks_for_fp32(self) -> bool:
        return str(self.arg("amp")).lower() in {"false", "fp32"}

    @property
    def has_mean_loss(self) -> bool:
        """Whether a batch's loss is a mean, not a sum. Accumulating more batches then makes a larger update."""
        return self.task == "classify" or "rtdetr" in self.model.lower()

    @property
    def has_mosaic(self) -> bool:
        return self.task != "classify" and bool(self.arg("mosaic"))

    @property
    def has_buffer(self) -> bool:
        return self.task != "classify" and not self.script

    @property
    def has_boxes(self) -> bool:
        return self.task not in {"classify", *DENSE_TASKS}


@dataclass(frozen=True)
class PackedUserCode:
    """A job's model object, trainer class and patches, serialized for another process."""

    content: bytes = field(repr=False)
    digest: str
    """A hash of its code and layers."""


@dataclass(frozen=True)
class Sizing:
    """The largest image size that a job can use, in pixels along the long or the short side."""

    pixels: int
    side: Literal["long", "short"]

    def scale(self, long_side: float, short_side: float) -> float:
        return min(1.0, self.pixels / (long_side if self.side == "long" else short_side))

    def covers(self, other: "Sizing") -> bool:
        return self.pixels >= other.pixels and (self.side == "short" or other.side == "long")


@dataclass(frozen=True)
class Dataset:
    """Statistics of a dataset. Image counts are exact; the rest comes from `sampled` training images."""

    train_images: int
    val_images: int
    root: str = ""
    train: tuple[str, ...] = ()
    val: tuple[str, ...] = ()
    classes: int = 1
    fingerprint: str = ""
    sampled: int = 0
    corrupt: int = 0
    missing_labels: int = 0
    empty_labels: int = 0
    npy_files: int = 0
    long_side: float = 640
    aspect_ratio: float = field(default=0.75, metadata={"alias": "fill"})
    """The short side divided by the long side."""
    mean_pixels: float = 640 * 480
    mean_file_bytes: float = 160_000
    mean_labels: float = 7
    max_labels: int = 50
    read_seconds: float = 0.0002
    decode_seconds: float = 0.003
    channels: int = 3
    shrunk_to: Sizing | None = None
    """The size that its images were shrunk to, if this is a staged copy."""
    has_polygons: bool = False

    @property
    def has_npy_files(self) -> bool:
        """Whether most images have a .npy file, which Ultralytics reads instead of the image."""
        return 2 * self.npy_files > self.sampled

    @property
    def images(self) -> int:
        return self.train_images + self.val_images


@dataclass(frozen=True)
class Context:
    """Everything that is known before any training: the machine, job, dataset and software."""

    machine: Machine
    job: Job
    dataset: Dataset | None = None
    parameters: int = 2_600_000
    software: Software = field(default_factory=Software)
    storage: Storage = field(default_factory=Storage)
    staging: Storage = field(default_factory=Storage)
    """Where a staged copy would go."""
    image_cache_bytes: int = field(default=IMAGE_CACHE_BOUND, kw_only=True)
    """The most that a cache of decoded images may take: its size limit, or what its disk can spare."""

    @property
    def data(self) -> Dataset:
        """The dataset, or a typical one when none was given."""
        return self.dataset or Dataset(train_images=10_000, val_images=1_000)

    @property
    def spawns_workers(self) -> bool:
        """Whether each loader worker starts empty, and so imports torch and gets a copy of the dataset."""
        return self.machine.system != "Linux" or self.software.start_method != "fork"

    def for_epochs_of(self, seconds: float) -> "Context":
        """Return the context with `epochs` set to the number of epochs of this length that fit in `time=`, if given.

        Settings are then ranked by how soon they would finish as many epochs as the baseline does.
        """
        return replace(self, job=replace(self.job, epochs=self.job.epochs_at(seconds)))

    def gpus(self, device: str) -> tuple[Gpu, ...]:
        return tuple(gpu for gpu in self.machine.gpus if str(gpu.index) in device.split(","))

    def resident(self, batch: int) -> bool:
        """Return whether the whole dataset stays in the mosaic buffer, which then acts as a RAM cache."""
        return self.job.has_buffer and fits_the_buffer(self.data.train_images, batch)

    @property
    def staged_share(self) -> float:
        """The share of an image's pixels that a staged copy keeps. Only 1- and 3-channel images are shrunk."""
        if self.data.channels not in (1, 3):
            return 1.0
        return self.job.sizing.scale(self.data.long_side, self.data.long_side * self.data.aspect_ratio) ** 2

"""What crosses the process boundary between the supervisor and the trainer."""

from dataclasses import dataclass, field

from yolotune.domain.job import Job
from yolotune.domain.machine import Gpu
from yolotune.domain.settings import Settings
from yolotune.domain.trial import Request, Usage


@dataclass(frozen=True)
class BurstSpec:
    request: Request
    job: Job
    """The job, pointed at a scratch view of the dataset."""
    train_images: int
    val_images: int
    cold: bool = False
    """The real dataset will not fit the page cache, so the sample must not stay in it."""
    gpu_bytes: int | None = None
    """The most that this burst may take of a GPU."""
    cores: tuple[tuple[int, ...], ...] = ()
    slow_start: bool = False
    """A knob makes the first steps slow, so that they say nothing of the later ones."""


@dataclass(frozen=True)
class BurstReport:
    """One rank's measurements. Seconds are totals over the timed window unless named otherwise."""

    effective: Settings
    images: int
    steps: int
    seconds: float
    wait: float
    transfer: float
    cpu: float
    load: float
    augment: float
    window: tuple[float, float]
    """Its start and end, by the wall clock."""
    startup: float
    cache_per_image: float
    full_val_seconds: float
    gap: float
    closed_augment_per_image: float | None
    ram_bytes: int
    gpu_bytes: int | None
    accelerations: tuple[Usage, ...] = ()
    check_seconds: float = 0.0


@dataclass(frozen=True)
class Survey:
    """What only a process with torch can tell."""

    gpus: tuple[Gpu, ...] = ()
    task: str = "detect"
    model: str = ""
    """The model that bursts train: the job's, or its untrained architecture."""
    parameters: int = 0
    stride: int = 32
    simulated: bool = False
    unsupported: tuple[str, ...] = ()
    """Knobs that this Ultralytics release gives no way to apply."""
    other_weights: dict[str, str] = field(default_factory=dict)
    """The files that bursts load for `pretrained` and its like."""
    trainer_file: str | None = None


@dataclass(frozen=True)
class Order:
    """One piece of work for a child process. `folder` holds its payload, and a file of events for each rank."""

    action: str
    folder: str
    ranks: int = 1

"""What crosses the process boundary between the supervisor and the trainer."""

from dataclasses import dataclass, field

from yolotune.domain.job import Job
from yolotune.domain.machine import Gpu
from yolotune.domain.settings import Settings
from yolotune.domain.trial import Request, Scope, Usage


@dataclass(frozen=True)
class TrialSpec:
    request: Request
    job: Job
    """The job, pointed at a scratch view of the dataset unless it has `images`."""
    train_images: int
    val_images: int
    cold: bool = False
    """The real dataset will not fit the page cache, so the sample must not stay in it."""
    gpu_bytes: int | None = None
    """The most that this trial may take of a GPU."""
    cores: tuple[tuple[int, ...], ...] = ()
    slow_start: bool = False
    """A knob makes the first steps slow, so that they say nothing of the later ones."""
    rebuild: Scope = "process"
    apart: tuple[str, ...] = ()
    """`device` times it on batches held in memory, and `loader` without the model. With neither, the job runs whole."""
    validate: bool = True
    save: bool = True
    cached_share: float = 1.0
    """Of the real dataset's images, those that a cache of decoded ones would have room for."""
    copy: str | None = None
    """A staged copy of the view, from which it reads the training images."""
    images: tuple[str, ...] = ()
    """Those to train on, for a job that reads its own dataset where it lies."""


@dataclass(frozen=True)
class Window:
    """One rank's timed steps. Seconds are totals."""

    images: int
    steps: int
    seconds: float
    wait: float = 0.0
    transfer: float = 0.0
    cpu: float = 0.0
    load: float = 0.0
    augment: float = 0.0
    span: tuple[float, float] = (0.0, 0.0)
    """Its start and end, by the wall clock."""
    optimizer_seconds: float = 0.0
    """Of one optimizer step, and not a total."""


@dataclass(frozen=True)
class Validation:
    """One rank's seconds."""

    per_image: float
    """Without loading it."""
    overhead: float = 0.0
    """Whatever surrounds the loop over batches."""
    sharded: bool = False
    """All ranks share the split."""
    new_shape: float = 0.0
    """What the first batch of each shape takes more."""


@dataclass(frozen=True)
class TrialReport:
    """What one rank measured. None is what was not asked for, or could not be read."""

    effective: Settings
    training: Window | None = None
    loader: Window | None = None
    """The loader by itself."""
    validation: Validation | None = None
    val_loading: float = 0.0
    """Seconds for one validation image in one process."""
    gap: float | None = None
    startup: float = 0.0
    """Seconds that a real run takes more than its epochs, apart from caches, checks and starting workers."""
    steady_seconds: float = 0.0
    """What another window of the same settings would take."""
    cache_per_image: float = 0.0
    closed_augment_per_image: float | None = None
    ram_bytes: int | None = None
    gpu_bytes: int | None = None
    accelerations: tuple[Usage, ...] = ()
    check_seconds: float = 0.0


@dataclass(frozen=True)
class Survey:
    """What only a process with torch can tell."""

    gpus: tuple[Gpu, ...] = ()
    task: str = "detect"
    model: str = ""
    """The model that trials train: the job's, or its untrained architecture."""
    parameters: int = 0
    stride: int = 32
    simulated: bool = False
    other_weights: dict[str, str] = field(default_factory=dict)
    """The files that trials load for `pretrained` and its like."""
    trainer_file: str | None = None
    import_seconds: float | None = None
    own_code: bool = False
    """The job has a trainer or patches of the user's."""
    own_dataset: bool = False
    refusals: dict[str, str] = field(default_factory=dict)
    """For `workers` and `ranks`, why the job's code may be given none that it does not have."""


CARRIED, FENCED = "carried", "fenced"
"""Files in the scratch folder: the user's code for each child, and the dataset's folders if that code is fenced in."""


@dataclass(frozen=True)
class Order:
    """One piece of work for a child process. `folder` holds its payloads, and a file of events for each rank."""

    action: str
    folder: str
    ranks: int = 1

"""A request for one trial, and its record."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from yolotune.domain.settings import Settings

Purpose = Literal["screen", "soak", "confirm"]
STRESS_TEST: Purpose = "soak"  # its name in files
WARM = 0  # as a request's `process`: one that screening keeps alive, and changes from setting to setting
Scope = Literal["nothing", "loader", "model", "process"]
"""What must be built anew, from least to most."""
CheckStatus = Literal["equal", "close", "differs", "unavailable"]
Status = Literal[
    "ok", "gpu_oom", "host_oom", "shm", "open_files", "worker_killed", "disk_full", "timeout", "budget", "bad_loss",
    "altered", "crash",
]  # fmt: skip

OUT_OF_MEMORY: tuple[Status, ...] = ("gpu_oom", "host_oom", "shm", "worker_killed")

REMEDIES: dict[Status, str] = {
    "gpu_oom": "Lower the batch, turn AMP on, or free the GPU.",
    "host_oom": "Use fewer workers, a smaller batch or no RAM cache, or raise the memory limit.",
    "shm": "Enlarge /dev/shm (docker run --shm-size), or use fewer workers.",
    "open_files": "Raise the limit with `ulimit -n 4096`, or use fewer workers.",
    "worker_killed": "Something killed a loader worker, most often for memory. Use fewer workers; check `dmesg`.",
    "disk_full": "Free disk space, or point TMPDIR at a larger disk.",
    "timeout": "The run stopped making progress. Check the dataset's storage and the log, or try workers=0.",
    "budget": "The time ran out before this trial ended. Raise --budget.",
    "bad_loss": "Turn AMP off, lower lr0, and check that the labels are not empty.",
    "altered": "Ultralytics did not run what was asked. Use the settings that took effect.",
    "crash": "Read the log. If plain `yolo train` fails in the same way, fix that first.",
}


@dataclass(frozen=True)
class Request:
    settings: Settings
    stock: bool
    """Run as plain Ultralytics would, without our launcher."""
    purpose: Purpose = "screen"
    repeat: int = 0
    """Tells apart the observations of one setting."""
    window_seconds: float = 2.5
    limit_seconds: float = 600.0
    """What is left of the budget."""
    process: int | None = None
    """`WARM`, or the number of a process that only these settings use. None starts one for this trial alone."""
    expected_seconds: float | None = None
    """A trial that takes many times as long is ended."""
    rate_to_beat: float | None = None
    """Images/s. A window that is clearly slower ends early."""
    whole_epoch: bool = False
    """Time validation and the checkpoint too, even where earlier trials' times could stand for them."""


@dataclass(frozen=True)
class Costs:
    """Seconds for one training image. The first three are of the whole job; the others are of one process."""

    device: float
    """Everything but waiting for data."""
    transfer: float
    trainer_cpu: float
    load: float
    """Reading and decoding."""
    augment: float

    @property
    def loader(self) -> float:
        return self.load + self.augment


@dataclass(frozen=True)
class Telemetry:
    """GPU readings during the timed window. Power and energy are summed over the GPUs."""

    utilisation: float | None = None
    memory_bytes: int | None = None
    watts: float | None = None
    joules: float | None = None
    celsius: float | None = None
    throttle: tuple[str, ...] = ()
    pcie_generation: int | None = None
    pcie_width: int | None = None


@dataclass(frozen=True)
class Check:
    """A comparison with plain Ultralytics. Deviation and tolerance are relative."""

    name: str
    status: CheckStatus
    deviation: float | None = None
    tolerance: float | None = None
    reason: str = ""

    @property
    def passed(self) -> bool:
        return self.status in {"equal", "close"}


@dataclass(frozen=True)
class Usage:
    """For how many steps an acceleration ran, and for how many plain Ultralytics stood in."""

    name: str
    ran: int = 0
    fell_back: int = 0
    reason: str = ""
    """Why it fell back."""
    check: Check | None = None
    counted: str = "steps"
    """Or "validations", or "checkpoints"."""

    def __str__(self) -> str:
        return f"{self.name} ran for {self.ran} {self.counted} and fell back for {self.fell_back}"


@dataclass(frozen=True)
class Trial:
    """Validation, epoch and set-up times are projected to the full dataset. A failure has no rate."""

    requested: Settings
    status: Status
    wall_seconds: float
    purpose: Purpose = "screen"
    effective: Settings | None = None
    images_per_second: float | None = None
    wait_share: float | None = None
    costs: Costs | None = None
    steps: int = 0
    val_seconds: float = 0.0
    gap_seconds: float = 0.0
    epoch_seconds: float | None = None
    setup_seconds: float = 0.0
    closed_augment_seconds: float | None = None
    """Augmenting one image once mosaic has closed. Only a stress test gets that far."""
    peak_ram_bytes: int | None = None
    peak_shm_bytes: int | None = None
    peak_gpu_bytes: int | None = None
    telemetry: Telemetry | None = None
    message: str = ""
    remedy: str = ""
    log: str | None = None
    reused: bool = False
    sweep_id: str = field(default="", metadata={"alias": "sitting"})
    """The run of `sweep` that timed it. A machine drifts, so only trials of one sweep can be compared."""
    accelerations: tuple[Usage, ...] = ()
    check_seconds: float = 0.0
    """What checking the accelerations took. A stress test does that, as every real run will."""
    rebuilt: Scope = "process"
    start_seconds: float = 0.0
    """The part of `wall_seconds` that a second window in the same process would not take."""
    timed_apart: tuple[str, ...] = ()
    """`device`, `loader` or both, where each was timed alone. A part that is not named comes from an earlier trial."""
    optimizer_seconds: float = 0.0
    """Of one optimizer step."""

    @property
    def ok(self) -> bool:
        return self.status == "ok"

    @property
    def timed(self) -> bool:
        """Whether its rate counts. A stress test's does not: it trains on the densest images."""
        return self.ok and self.purpose != STRESS_TEST

    def job_seconds(self, epochs: int) -> float:
        assert self.epoch_seconds is not None
        return self.setup_seconds + epochs * self.epoch_seconds


Measure = Callable[[Request], Trial]

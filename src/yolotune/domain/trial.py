"""A request for one trial, and its record."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from yolotune.domain.settings import Settings

Purpose = Literal["screen", "soak", "confirm"]
STRESS_TEST: Purpose = "soak"  # its name in files
LEAST_STEPS: dict[Purpose, int] = {"screen": 2, STRESS_TEST: 1, "confirm": 3}
"""The fewest steps in a timed window. One step of a shared machine can be off by a third."""
WARM = 0  # the `process` number of those that screening keeps alive and reuses for different settings
Scope = Literal["nothing", "loader", "model", "process"]
"""What must be rebuilt, from least to most."""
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
    "timeout": "The run hung or was very slow. Check other jobs, the dataset's storage and the log, or try workers=0.",
    "budget": "The time ran out before this trial ended. Raise --budget.",
    "bad_loss": "Turn AMP off, lower lr0, and check that the labels are not empty.",
    "altered": "Ultralytics did not run what was asked. Use the settings that took effect.",
    "crash": "Read the log. If the training fails in the same way without yolotune, fix that first.",
}


@dataclass(frozen=True)
class Request:
    settings: Settings
    stock: bool
    """Whether to run as plain Ultralytics would, without yolotune's launcher."""
    purpose: Purpose = "screen"
    repeat: int = 0
    """Numbers the repeated trials of the same settings."""
    window_seconds: float = 2.5
    limit_seconds: float = 600.0
    """What is left of the budget."""
    process: int | None = None
    """`WARM`, or the number of a process that only these settings use. None starts one just for this trial."""
    expected_seconds: float | None = None
    """The expected duration. A trial that takes several times as long is stopped."""
    rate_to_beat: float | None = None
    """A rate in images per second. A window that is clearly slower ends early."""
    whole_epoch: bool = False
    """Whether to time validation and the checkpoint even if earlier trials' times could be reused."""

    @property
    def least_steps(self) -> int:
        return LEAST_STEPS[self.purpose]


@dataclass(frozen=True)
class Costs:
    """Seconds per training image. The first three fields are for the whole job, and the others for one process."""

    device: float
    """The time for everything except waiting for data."""
    transfer: float
    trainer_cpu: float
    load: float
    """The time to read and decode."""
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
    """How many steps an acceleration ran for, and how many fell back to plain Ultralytics."""

    name: str
    ran: int = 0
    fell_back: int = 0
    reason: str = ""
    """Why it fell back."""
    check: Check | None = None
    counted: str = "steps"
    """The unit of the counts, such as "steps" or "validations"."""

    def __str__(self) -> str:
        return f"{self.name} ran for {self.ran} {self.counted} and fell back for {self.fell_back}"


@dataclass(frozen=True)
class Trial:
    """The record of one trial. A failed trial has no rate.

    Validation, epoch and set-up times are projected to the full dataset.
    """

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
    """The time to augment one image after mosaic has closed. Only a stress test gets that far."""
    peak_ram_bytes: int | None = None
    peak_shm_bytes: int | None = None
    peak_gpu_bytes: int | None = None
    telemetry: Telemetry | None = None
    message: str = ""
    remedy: str = ""
    log: str | None = None
    reused: bool = False
    sweep_id: str = field(default="", metadata={"alias": "sitting"})
    """The sweep that timed it. A machine's speed drifts, so only trials of the same sweep can be compared."""
    accelerations: tuple[Usage, ...] = ()
    check_seconds: float = 0.0
    """The time spent checking the accelerations. A stress test checks them, as every real run will."""
    rebuilt: Scope = "process"
    start_seconds: float = 0.0
    """The part of `wall_seconds` that a second window in the same process would not take."""
    timed_apart: tuple[str, ...] = ()
    """The parts that were timed separately (`device`, `loader` or both). If only one, the other's time is reused."""
    optimizer_seconds: float = 0.0
    """The time of one optimizer step."""
    round: int = 0
    """The round of confirmation that it belongs to, counted from 1."""

    @property
    def ok(self) -> bool:
        return self.status == "ok"

    @property
    def timed(self) -> bool:
        """Whether its rate can be used. A stress test's rate cannot, because it trains on the densest images."""
        return self.ok and self.purpose != STRESS_TEST

    def job_seconds(self, epochs: int) -> float:
        assert self.epoch_seconds is not None
        return self.setup_seconds + epochs * self.epoch_seconds


Measure = Callable[[Request], Trial]

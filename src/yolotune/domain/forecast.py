"""What `estimate` concludes."""

from dataclasses import dataclass

from yolotune.domain import VERSION
from yolotune.domain.machine import Machine
from yolotune.domain.settings import Settings
from yolotune.domain.trial import Status


@dataclass(frozen=True)
class Projection:
    """Times are projected from one short measurement, and are None for settings that fail or would not fit."""

    settings: Settings | None = None
    status: Status = "ok"
    epoch_seconds: float | None = None
    job_seconds: float | None = None
    in_time: bool | None = None
    """Whether it ends before the deadline, where there is one."""


@dataclass(frozen=True)
class JobForecast:
    model: str
    imgsz: int
    epochs: int
    fits: bool | None
    """None where it failed for another cause than memory or disk."""
    baseline: Projection
    plan: Projection
    reason: str = ""
    """Why the baseline, or every setting, cannot run."""


@dataclass(frozen=True)
class Forecast:
    machine: Machine
    jobs: tuple[JobForecast, ...]
    deadline_seconds: float | None = None
    notes: tuple[str, ...] = ()
    simulated: bool = False
    version: str = VERSION

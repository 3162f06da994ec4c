"""The records that `estimate` returns."""

from dataclasses import dataclass

from yolotune.domain import VERSION
from yolotune.domain.machine import Machine
from yolotune.domain.settings import Settings
from yolotune.domain.trial import Status


@dataclass(frozen=True)
class Projection:
    """A job's times, projected from one short measurement. They are None if the settings fail or would not fit."""

    settings: Settings | None = None
    status: Status = "ok"
    epoch_seconds: float | None = None
    job_seconds: float | None = None
    in_time: bool | None = None
    """Whether the job ends before the deadline. None if there is no deadline."""


@dataclass(frozen=True)
class JobForecast:
    model: str
    imgsz: int
    epochs: int
    fits: bool | None
    """Whether the job fits in memory and on disk. None if it failed for another reason."""
    baseline: Projection
    plan: Projection
    reason: str = ""
    """Why the baseline, or every setting, cannot run."""
    tuning_seconds: float = 0.0
    """The budget of the sweep that would find the plan. `plan.in_time` allows for it."""
    command: str = ""
    """The command that tunes the job with that budget, and trains it."""


@dataclass(frozen=True)
class Forecast:
    machine: Machine
    jobs: tuple[JobForecast, ...]
    deadline_seconds: float | None = None
    notes: tuple[str, ...] = ()
    simulated: bool = False
    version: str = VERSION
    estimate: bool = False
    """Whether the times are from arithmetic for another machine, and nothing was timed."""

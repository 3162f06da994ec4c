"""The records of `explain`: what it observes about a run, and what it concludes."""

from dataclasses import dataclass, field
from typing import Any, Literal

from yolotune.domain import VERSION
from yolotune.domain.limits import Limit, TimeSpent
from yolotune.domain.result import Finding
from yolotune.domain.settings import Settings

Phase = Literal["loader", "step", "validation", "checkpoint"]


@dataclass(frozen=True)
class Epoch:
    number: int
    seconds: float
    starts_a_process: bool = False
    """Whether the run started or resumed with this epoch, so that its time includes the warm-up."""


@dataclass(frozen=True)
class PastRun:
    """An earlier training run, as read from its folder."""

    folder: str
    epochs: tuple[Epoch, ...]
    asked: dict[str, Any]
    """The arguments as the run was given them."""
    used: dict[str, Any]
    """The arguments in its checkpoint, after Ultralytics changed them. Empty if there is no checkpoint."""
    settings: Settings | None = None
    """The settings of the plan that it ran with."""
    standalone: bool = False
    """Whether the standalone YOLOv5 or YOLOv9 scripts made the run."""
    time: TimeSpent | None = None
    """Where its time went, if yolotune trained it."""


@dataclass(frozen=True)
class RunSummary:
    """One of a project's runs."""

    name: str
    epochs: int = 0
    epoch_seconds: float | None = None
    seconds: float | None = None
    limit: Limit | None = None
    differs: dict[str, str] = field(default_factory=dict)
    """Its values of the settings and arguments in which the project's runs differ."""


@dataclass(frozen=True)
class Activity:
    """What one process did while it was watched."""

    cores: float
    running: float
    """The share of the time in which it computed, or waited for a core."""
    in_io: float | None
    """The share of the time in which it waited for a disk. Only Linux reports this."""


@dataclass(frozen=True)
class Observation:
    pid: int
    seconds: float
    trainers: tuple[Activity, ...]
    workers: tuple[Activity, ...] = ()
    reading_share: float | None = None
    """The share of the first trainer's time that it spent reading one file after another."""
    phases: dict[Phase, float] = field(default_factory=dict)
    """The share of its time in each phase, from its Python stack. Empty if py-spy could not read the stack."""
    on_a_gpu: bool = False
    gpu_percent: float | None = None
    gpu_is_shared: bool = False
    memory_bytes: tuple[int, ...] = ()
    """The total memory of all its processes, sampled at even intervals."""
    available_bytes: int = 0


@dataclass(frozen=True)
class Explanation:
    limit: Limit | None
    """The bottleneck, or None if the evidence does not show one."""
    evidence: tuple[str, ...]
    findings: tuple[Finding, ...] = ()
    epoch_seconds: float | None = None
    """The median epoch time, without the epochs that include a warm-up."""
    epochs: tuple[Epoch, ...] = ()
    settings: dict[str, str] = field(default_factory=dict)
    """The settings that took effect, each in a few words."""
    command: str | None = None
    """A command that would speed up the run."""
    observation: Observation | None = None
    version: str = VERSION
    runs: tuple[RunSummary, ...] = ()
    """For a project's folder, its runs. `settings` then has what they have in common."""

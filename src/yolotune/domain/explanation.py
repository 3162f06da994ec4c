"""What `explain` sees of a run, and what it concludes."""

from dataclasses import dataclass, field
from typing import Any, Literal

from yolotune.domain import VERSION
from yolotune.domain.result import Finding
from yolotune.domain.settings import Settings

Limit = Literal["loader", "device", "launches", "storage", "validation", "checkpoint"]
Phase = Literal["loader", "step", "validation", "checkpoint"]


@dataclass(frozen=True)
class Epoch:
    number: int
    seconds: float
    starts_a_process: bool = False
    """The run started or was resumed here, so the time includes warming up."""


@dataclass(frozen=True)
class PastRun:
    """What a run's folder holds."""

    folder: str
    epochs: tuple[Epoch, ...]
    asked: dict[str, Any]
    """The arguments as the run was given them."""
    used: dict[str, Any]
    """As its checkpoint has them, after Ultralytics' own changes. Empty without a checkpoint."""
    settings: Settings | None = None
    """Those of the plan that it ran with."""
    standalone: bool = False
    """It is a run of the YOLOv5 or YOLOv9 scripts."""


@dataclass(frozen=True)
class Activity:
    """Of one process while it was watched."""

    cores: float
    running: float
    """The share of the time in which it computed, or waited for a core."""
    in_io: float | None
    """The share in which it waited for a disk. Only Linux tells."""


@dataclass(frozen=True)
class Observation:
    pid: int
    seconds: float
    trainers: tuple[Activity, ...]
    workers: tuple[Activity, ...] = ()
    reading_share: float | None = None
    """Of the first trainer's time, the part in which it read one file after another."""
    phases: dict[Phase, float] = field(default_factory=dict)
    """The shares of its time by its Python stack, where py-spy could read that."""
    on_a_gpu: bool = False
    gpu_percent: float | None = None
    gpu_is_shared: bool = False
    memory_bytes: tuple[int, ...] = ()
    """What all its processes held, at even intervals."""
    available_bytes: int = 0


@dataclass(frozen=True)
class Explanation:
    limit: Limit | None
    """None where the evidence does not tell."""
    evidence: tuple[str, ...]
    findings: tuple[Finding, ...] = ()
    epoch_seconds: float | None = None
    """The median, without epochs that warm up."""
    epochs: tuple[Epoch, ...] = ()
    settings: dict[str, str] = field(default_factory=dict)
    """What really applied, each in a few words."""
    command: str | None = None
    """What would speed it up."""
    observation: Observation | None = None
    version: str = VERSION

"""What the user has asked of `run`, `enable` or `train` without a file."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from yolotune.api.run.first_plan import SharedFirstPlan
from yolotune.domain.options import Level
from yolotune.domain.result import Result


@dataclass(frozen=True)
class RunOptions:
    how_to_reuse: Callable[[Path], str]
    """What to type so that this plan file is used from now on."""
    plan: Path | Result | None = None
    budget: float | None = None
    fresh: bool = False
    allow: Level = "rounding"
    cpu_ranks: bool = False
    """Whether tuning may choose them. A script's state can never be sure to reach another rank."""
    trainer: str | None = None
    """As a command named it."""
    first: SharedFirstPlan = field(default_factory=SharedFirstPlan)

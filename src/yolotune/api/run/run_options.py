"""The user's options for `yolotune run`, `yolotune.enable()`, and `yolotune train` without a file."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from yolotune.api.run.first_plan import SharedFirstPlan
from yolotune.domain.options import Level
from yolotune.domain.result import Result


@dataclass(frozen=True)
class RunOptions:
    how_to_reuse: Callable[[Path], str]
    """Returns the command or the line of code that reuses a given plan file."""
    plan: Path | Result | None = None
    budget: float | None = None
    fresh: bool = False
    allow: Level = "rounding"
    cpu_ranks: bool = False
    """Whether tuning may add CPU ranks. False for scripts, because their state may not reach the other ranks."""
    trainer: str | None = None
    """The trainer's name, as it was given on the command line."""
    resume: bool = False
    is_a_script: bool = False
    completed: Counter[str] = field(default_factory=Counter)
    """How often each job has ended in this script. The same arguments again are another job, as its code may differ."""
    first: SharedFirstPlan = field(default_factory=SharedFirstPlan)

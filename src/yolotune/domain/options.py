"""How a sweep is steered."""

from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from yolotune.domain.errors import InputError

Level = Literal["nothing", "rounding", "settings"]
"""What yolotune may change in a training, from least to most."""
LEVELS: tuple[Level, ...] = get_args(Level)
HEADROOM = 0.15  # of memory and disk: a guess at what a long run adds to a trial's peak


def level(word: object, default: Level) -> Level:
    """`--allow`, as it was typed."""
    for each in LEVELS:
        if each == (default if word is None else str(word).strip().lower()):
            return each
    raise InputError(f"{word!r} is not a value of --allow.", f"Choose one of {', '.join(LEVELS)}.")


def admits(allowed: Level, needed: Level) -> bool:
    return LEVELS.index(needed) <= LEVELS.index(allowed)


@dataclass(frozen=True)
class Options:
    """A preset file holds these same keys."""

    budget: float = 300.0
    window: float = 2.5
    """Seconds of steady training that a trial times, unless its rate is clear sooner."""
    screen_share: float = 0.05
    """The share of the budget after which a trial must promise much, or repay its time in the job."""
    patience: float = 0.005
    """Screening stops when no trial is expected to gain this share of the job's time."""
    exhaustive: bool = False
    """Try every value of every knob once, even where the rate model expects nothing of it."""
    try_listed: bool = True
    """Try every value that the user listed, and do not merely keep to them."""
    max_pairs: int = 6
    """The most rounds of confirmation."""
    headroom: float = HEADROOM
    stall: float = 60.0
    """Seconds without progress after which a trial counts as hung."""
    allow: Level = "settings"
    stock_only: bool = False
    large_batch: bool = False
    nondeterministic: bool = False
    candidates: dict[str, tuple[Any, ...]] = field(default_factory=dict)
    """The user's values for a knob. A single one fixes it."""
    accelerations: tuple[str, ...] | None = None
    """Those that may be tried; None allows all."""

    def asks_for(self, knob: str) -> bool:
        """Whether an option of its own lets the knob change, at any level."""
        asked = {"batch": self.large_batch, "deterministic": self.nondeterministic}
        return asked.get(knob, knob == "val_every" and knob in self.candidates)

    def allows(self, acceleration: str) -> bool:
        return self.accelerations is None or acceleration in self.accelerations

"""The options of a sweep, and the levels of `--allow`."""

from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from yolotune.domain.errors import InputError

Level = Literal["nothing", "rounding", "settings"]
"""What yolotune may change in a training, from least to most."""
LEVELS: tuple[Level, ...] = get_args(Level)
HEADROOM = 0.15  # the share of memory and disk kept free; a guess at what a long run adds to a trial's peak
LONGEST_SHARE = 0.25  # of the budget, that one screening trial may take; chosen by judgement


def level(word: object, default: Level) -> Level:
    """Parse the value of `--allow`."""
    for each in LEVELS:
        if each == (default if word is None else str(word).strip().lower()):
            return each
    raise InputError(f"{word!r} is not a value of --allow.", f"Choose one of {', '.join(LEVELS)}.")


def admits(allowed: Level, needed: Level) -> bool:
    return LEVELS.index(needed) <= LEVELS.index(allowed)


@dataclass(frozen=True)
class Options:
    """The options of a sweep. A preset file has the same keys."""

    budget: float = 300.0
    window: float = 2.5
    """Seconds of steady training that a trial times, unless its rate is clear sooner."""
    screen_share: float = 0.05
    """The share of the budget after which a trial must promise a large gain, or save the job more than it costs."""
    patience: float = 0.005
    """Screening stops when no trial is expected to gain this share of the job's time."""
    exhaustive: bool = False
    """Try every value of every knob once, even if the rate model expects no gain from it."""
    try_listed: bool = True
    """Try every value that the user listed. If False, the lists only limit the search."""
    time_alone: bool = True
    """Time each of workers, batch, cache and AMP alone, even where the user listed no values."""
    max_pairs: int = 6
    """The largest number of confirmation rounds."""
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
    """The accelerations that may be tried. None allows all."""

    def asks_for(self, knob: str) -> bool:
        """Return whether the knob's own option lets it change, whatever `--allow` says."""
        asked = {"batch": self.large_batch, "deterministic": self.nondeterministic}
        return asked.get(knob, knob == "val_every" and knob in self.candidates)

    def allows(self, acceleration: str) -> bool:
        return self.accelerations is None or acceleration in self.accelerations


AUTO = "auto"
"""As `resume=`: start the job, or go on with its unfinished run, or leave its finished run alone."""

"""Estimates, without trials, whether the next `--allow` level would be clearly faster."""

import math

from yolotune.advice.recommend import estimated_rates, starting_settings
from yolotune.domain.job import Context
from yolotune.domain.options import HEADROOM, LEVELS, Level, Options
from yolotune.domain.settings import Settings
from yolotune.domain.trial import Status
from yolotune.tuning.predict import footprint
from yolotune.tuning.search.moves import predicted_best
from yolotune.tuning.search.space import Space

_CLEAR_GAIN = 1.25  # a guess: a smaller estimated gain is within the estimate's error
_TRADE_OFFS = {
    "rounding": "the weights would differ by rounding",
    "settings": "batch, workers or precision might change",
}


def hint(context: Context, allowed: Level, fixed: dict[str, tuple[object, ...]]) -> str | None:
    """Return a hint if the next level promises a clear gain. `fixed` holds the knob values that user code fixes."""
    if allowed == LEVELS[-1]:
        return None
    start, following = starting_settings(context), LEVELS[LEVELS.index(allowed) + 1]
    rates, unstaged = estimated_rates(context, start), fixed | {"staged": (False,)}

    def obstacle(settings: Settings) -> tuple[Status, str] | None:
        return footprint.misfit(context, settings, HEADROOM)

    def seconds(level: Level) -> float:
        space = Space(context, Options(allow=level, candidates=unstaged if level == "settings" else {}), stock=False)
        return rates.job_seconds(
            predicted_best(space, start, rates, obstacle, lambda s: math.log(rates.job_seconds(s)))
        )

    if (gain := seconds(allowed) / seconds(following)) < _CLEAR_GAIN:
        return None
    return f"With --allow {following}, tuning could gain an estimated {gain:.1f}× more, and {_TRADE_OFFS[following]}."

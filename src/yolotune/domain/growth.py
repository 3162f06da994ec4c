"""Tells steady growth of memory from noise, and from a cache that is filling up."""

from collections.abc import Sequence
from statistics import correlation, linear_regression

# Chosen by judgement. The tests try them on healthy and on leaking runs.
_FEWEST, _MOST = 4, 10  # the number of readings to look at
_STRAIGHT = 0.95  # the lowest correlation of the readings with time
_KEEPS_GROWING = 0.7  # the lowest ratio of the later half's slope to the earlier half's


def _slope(values: Sequence[float]) -> float:
    return linear_regression(range(len(values)), values).slope


def steady_growth(readings: Sequence[float]) -> float | None:
    """Return the growth per reading if the latest readings lie on a rising line, or else None."""
    recent = readings[-_MOST:]
    if len(recent) < _FEWEST or recent[-1] <= recent[0] or correlation(range(len(recent)), recent) < _STRAIGHT:
        return None
    earlier, later = _slope(recent[: len(recent) // 2]), _slope(recent[len(recent) // 2 :])
    return min(later, _slope(recent)) if later >= _KEEPS_GROWING * earlier > 0 else None

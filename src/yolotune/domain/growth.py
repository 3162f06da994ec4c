"""Tells steady growth of memory from noise, and from a cache that is filling up."""

from collections.abc import Sequence
from statistics import correlation, linear_regression

# Judgements, tried on healthy and leaking runs in the tests.
_FEWEST, _MOST = 4, 10  # readings
_STRAIGHT = 0.95  # their correlation with time
_KEEPS_GROWING = 0.7  # the later half's slope, against the earlier half's


def _slope(values: Sequence[float]) -> float:
    return linear_regression(range(len(values)), values).slope


def steady_growth(readings: Sequence[float]) -> float | None:
    """From one reading to the next, where the latest ones lie on a rising line."""
    recent = readings[-_MOST:]
    if len(recent) < _FEWEST or recent[-1] <= recent[0] or correlation(range(len(recent)), recent) < _STRAIGHT:
        return None
    earlier, later = _slope(recent[: len(recent) // 2]), _slope(recent[len(recent) // 2 :])
    return min(later, _slope(recent)) if later >= _KEEPS_GROWING * earlier > 0 else None

"""Decides when a timed window has run for long enough."""

import math
from statistics import fmean, stdev

from yolotune.domain.trial import Request

# These are guesses. `benchmarks/warm.py` compares the results with trials in fresh processes.
_PARTS = 10  # parts in a full window, which can end after any of them
_TIGHT = 0.015  # a relative standard error of the parts' mean that is small enough to stop early
_SHORTEST_IF_STEADY, _SHORTEST_IF_SLOWER = 1 / 3, 1 / 6  # the shortest windows, as shares of a full one
_CLEARLY_SLOWER = 1.25  # times as slow as the rate to beat


class WindowRule:
    """Splits a window into parts, each a multiple of `multiple` steps. `pace` is a guess at the seconds per step."""

    def __init__(self, request: Request, pace: float, multiple: int = 1) -> None:
        self._request, self._multiple, self._pace = request, multiple, pace
        self._paces: list[float] = []
        self._steps = 0

    @property
    def next_steps(self) -> int:
        part = self._request.window_seconds / _PARTS
        return self._multiple * max(1, round(part / max(self._pace, 1e-4) / self._multiple))

    def is_over(self, pace: float, elapsed: float) -> bool:
        """Record a part's seconds per step, and return whether the window can end after `elapsed` seconds."""
        self._steps += self.next_steps
        self._paces.append(pace)
        self._pace, request, window = pace, self._request, self._request.window_seconds
        mean, parts = fmean(self._paces), len(self._paces)
        lost = _CLEARLY_SLOWER * request.settings.batch / mean < (request.rate_to_beat or 0)
        tight = parts > 1 and stdev(self._paces) / math.sqrt(parts - 1) <= _TIGHT * mean
        full = elapsed + self.next_steps * pace / 2 >= window
        if self._steps < request.least_steps:
            return False
        return full or elapsed >= window * (_SHORTEST_IF_SLOWER if lost else _SHORTEST_IF_STEADY if tight else math.inf)

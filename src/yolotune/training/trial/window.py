"""Decides when a timed window has run for long enough."""

import math
from statistics import fmean, stdev

from yolotune.domain.trial import Request

# Judgements. `benchmarks/warm.py` sets the outcome against fresh trials.
_PARTS = 10  # of a full window. It can end after each.
_TIGHT = 0.015  # the standard error of the parts' mean, as a share of it
_LEAST_WHEN_TIGHT, _LEAST_WHEN_LOST = 1 / 3, 1 / 6  # of a full window
_CLEARLY_LOST = 1.25  # times as slow as the rate to beat


class WindowRule:
    """A window is timed in parts, each a multiple of `multiple` steps. `pace` is a guess at one step's seconds."""

    def __init__(self, request: Request, pace: float, multiple: int = 1) -> None:
        self._request, self._multiple, self._pace = request, multiple, pace
        self._paces: list[float] = []

    @property
    def next_steps(self) -> int:
        part = self._request.window_seconds / _PARTS
        return self._multiple * max(1, round(part / max(self._pace, 1e-4) / self._multiple))

    def is_over(self, pace: float, elapsed: float) -> bool:
        """After each part, with the seconds of one of its steps and of the window so far."""
        self._paces.append(pace)
        self._pace, request, window = pace, self._request, self._request.window_seconds
        mean, parts = fmean(self._paces), len(self._paces)
        lost = _CLEARLY_LOST * request.settings.batch / mean < (request.rate_to_beat or 0)
        tight = parts > 1 and stdev(self._paces) / math.sqrt(parts - 1) <= _TIGHT * mean
        full = elapsed + self.next_steps * pace / 2 >= window
        return full or elapsed >= window * (_LEAST_WHEN_LOST if lost else _LEAST_WHEN_TIGHT if tight else math.inf)

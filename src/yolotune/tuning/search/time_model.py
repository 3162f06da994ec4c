"""Predicts the job's time for any settings from the trials so far, with its uncertainty.

The model is a Gaussian process (Rasmussen and Williams, 2006, chapter 2) on the log of the job's time. The rate model
is its mean. Its kernel is a sum over knobs, so each trial informs all the settings that share a value with it.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import NormalDist, variance
from typing import Any

import numpy as np

from yolotune import knobs
from yolotune.domain.job import Context
from yolotune.domain.settings import Settings
from yolotune.domain.trial import Trial
from yolotune.tuning.predict.rates import Rates

# These, and each knob's `Cost.spread`, were chosen on the recorded grids and on simulated machines 0 to 99.
_INTERACTION = 0.035  # what no single knob explains, as a standard deviation of log time
_NOISE, _NOISE_WEIGHT = 0.05, 2  # a guess at one process's noise, and how many repeats that guess counts as
# On some machines all the estimates are far worse than `Cost.spread` says. This maps each factor to its log odds.
_WIDENINGS = {1: 0.0, 2: -1.0, 4: -2.5}
_VARIANCES = [knob.cost.spread**2 for knob in knobs.KNOBS]
_NORMAL = NormalDist()


@functools.lru_cache(4096)
def _values(settings: Settings) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """Return the values of all the knobs, and the values of the loader's knobs."""
    loader = (settings.workers, *knobs.image_values(settings))
    return tuple(settings.get(knob.name) for knob in knobs.KNOBS), loader


@functools.lru_cache(1 << 16)
def _knob_covariance(a: Settings, b: Settings) -> float:
    """Return the covariance of the rate model's errors for two settings."""
    (ours, our_loader), (theirs, their_loader) = _values(a), _values(b)
    shared = sum(part for part, one, other in zip(_VARIANCES, ours, theirs, strict=True) if one == other)
    return shared + _INTERACTION**2 * ((our_loader == their_loader) + (ours == theirs))


class TimeModel:
    def __init__(self, context: Context, trials: Sequence[Trial], drift: Mapping[str, float]) -> None:
        """Fit the model to one or more successful timings. `drift` is subtracted from each sweep's log times."""
        epochs = context.job.epochs
        anchor = min(trials, key=lambda trial: trial.job_seconds(epochs))
        assert anchor.costs
        self.rates = Rates(context, anchor.requested, anchor.costs, trials)
        logs = defaultdict(list)
        for trial in trials:
            logs[trial.requested].append(math.log(trial.job_seconds(epochs)) - drift.get(trial.sweep_id, 0.0))
        repeated = [values for values in logs.values() if len(values) > 1]
        squares = _NOISE_WEIGHT * _NOISE**2 + sum(variance(values) * (len(values) - 1) for values in repeated)
        self.noise = math.sqrt(squares / (_NOISE_WEIGHT + sum(len(values) - 1 for values in repeated)))
        self._seen, self._links = list(logs), functools.cache(self._link)
        self.log_time = functools.cache(self._log_time)
        misses = np.array([np.mean(v) - math.log(self.rates.job_seconds(s)) for s, v in logs.items()])
        of_the_knobs = np.array([[_knob_covariance(a, b) for b in self._seen] for a in self._seen])
        noise = np.diag([self.noise**2 / len(values) for values in logs.values()])
        kernels = {widening: 1 + widening**2 * of_the_knobs + noise for widening in _WIDENINGS}

        def log_odds(widening: int) -> float:
            fit = misses @ np.linalg.solve(kernels[widening], misses) + np.linalg.slogdet(kernels[widening])[1]
            return _WIDENINGS[widening] - float(fit) / 2

        self._widening = max(_WIDENINGS, key=log_odds)
        self._inverse = np.linalg.inv(kernels[self._widening])
        self._weights = self._inverse @ misses

    def _covariance(self, a: Settings, b: Settings) -> float:
        return 1 + self._widening**2 * _knob_covariance(a, b)

    def _link(self, settings: Settings) -> "np.typing.NDArray[np.float64]":
        return np.array([self._covariance(settings, seen) for seen in self._seen])

    def _log_time(self, settings: Settings) -> float:
        return math.log(self.rates.job_seconds(settings)) + float(self._links(settings) @ self._weights)

    def expected_gain(self, settings: Settings, over: Settings) -> float:
        """Return the expected saving in log job time from one more trial: the knowledge gradient (Frazier, 2009)."""
        links, other = self._links(settings), self._links(over)
        own = self._covariance(settings, settings) - float(links @ self._inverse @ links)
        shared = self._covariance(settings, over) - float(links @ self._inverse @ other)
        shift = max(1e-6, abs(own - shared) / math.sqrt(max(own, 0) + self.noise**2))
        lead = self.log_time(over) - self.log_time(settings)
        return float(lead * _NORMAL.cdf(lead / shift) + shift * _NORMAL.pdf(lead / shift))

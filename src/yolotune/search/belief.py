"""What the trials so far say about any settings' time, and how sure that is.

A Gaussian process (Rasmussen and Williams, 2006, chapter 2) on the log of the job's time. The rate model is its mean.
Its kernel is a sum over knobs, so that each trial informs all the settings that share a value with it.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import NormalDist, variance

import numpy as np

from yolotune.domain.job import Context
from yolotune.domain.settings import Settings
from yolotune.domain.trial import Trial
from yolotune.search.knobs import KNOBS
from yolotune.search.rates import Rates

_INTERACTION = 0.035  # what no single knob explains
_NOISE, _NOISE_WEIGHT = 0.05, 2  # of one process, until repeats show otherwise
_VARIANCES = [(knob.name, knob.doubt**2) for knob in KNOBS]
_NORMAL = NormalDist()


def _covariance(a: Settings, b: Settings) -> float:
    ours, theirs = vars(a), vars(b)
    shared = sum(part for name, part in _VARIANCES if ours[name] == theirs[name])
    same_loader = (a.workers, a.cache, a.staged) == (b.workers, b.cache, b.staged)
    return 1 + shared + _INTERACTION**2 * (same_loader + (a == b))


class Belief:
    def __init__(self, context: Context, trials: Sequence[Trial], drift: Mapping[str, float]) -> None:
        """`trials` are successful timings, at least one. `drift` is what to take off each sitting's log times."""
        epochs = context.job.epochs
        anchor = min(trials, key=lambda trial: trial.job_seconds(epochs))
        assert anchor.costs
        self.rates = Rates(context, anchor.requested, anchor.costs, trials)
        logs = defaultdict(list)
        for trial in trials:
            logs[trial.requested].append(math.log(trial.job_seconds(epochs)) - drift.get(trial.sitting, 0.0))
        repeated = [values for values in logs.values() if len(values) > 1]
        squares = _NOISE_WEIGHT * _NOISE**2 + sum(variance(values) * (len(values) - 1) for values in repeated)
        self.noise = math.sqrt(squares / (_NOISE_WEIGHT + sum(len(values) - 1 for values in repeated)))
        self._seen, self._links = list(logs), functools.cache(self._link)
        kernel = np.array([[_covariance(a, b) for b in self._seen] for a in self._seen])
        self._inverse = np.linalg.inv(kernel + np.diag([self.noise**2 / len(values) for values in logs.values()]))
        self._weights = self._inverse @ [np.mean(v) - math.log(self.rates.job_seconds(s)) for s, v in logs.items()]

    def _link(self, settings: Settings) -> "np.typing.NDArray[np.float64]":
        return np.array([_covariance(settings, seen) for seen in self._seen])

    def log_time(self, settings: Settings) -> float:
        return math.log(self.rates.job_seconds(settings)) + float(self._links(settings) @ self._weights)

    def expected_gain(self, settings: Settings, over: Settings) -> float:
        """What one more trial of `settings` should save of the job's time: the knowledge gradient (Frazier, 2009)."""
        links, other = self._links(settings), self._links(over)
        own = _covariance(settings, settings) - float(links @ self._inverse @ links)
        shared = _covariance(settings, over) - float(links @ self._inverse @ other)
        shift = max(1e-6, abs(own - shared) / math.sqrt(max(own, 0) + self.noise**2))
        lead = self.log_time(over) - self.log_time(settings)
        return float(lead * _NORMAL.cdf(lead / shift) + shift * _NORMAL.pdf(lead / shift))

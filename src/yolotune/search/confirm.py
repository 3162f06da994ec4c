"""Tells a real gain from the luck of having picked the best of many: fresh pairs, in alternating order."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

from yolotune.domain.result import Verdict
from yolotune.domain.settings import Settings
from yolotune.domain.trial import Trial
from yolotune.search.ledger import Ledger

LEAST_GAIN = 1.03
_LOOKS = (3, 6)
_T_95 = {3: 4.303, 4: 3.182, 5: 2.776, 6: 2.571}  # Student's t, two-sided, by the number of pairs


def interval(ratios: Sequence[float]) -> tuple[float, float, float]:
    """The geometric mean of three to six ratios, and the ends of its 95% interval."""
    logs = [math.log(ratio) for ratio in ratios]
    mean, half = fmean(logs), _T_95[len(logs)] * stdev(logs) / math.sqrt(len(logs))
    return math.exp(mean), math.exp(mean - half), math.exp(mean + half)


@dataclass(frozen=True)
class Comparison:
    verdict: Verdict
    speedup: float
    interval: tuple[float, float]
    pairs: int


def judge(pairs: Sequence[tuple[Trial, Trial]], epochs: int) -> Comparison:
    """Each pair is the baseline's trial and the finalist's. Faster epochs must also repay their set-up."""
    speedup, low, high = interval([(a.epoch_seconds or 0) / (b.epoch_seconds or 1) for a, b in pairs])
    whole = interval([a.job_seconds(epochs) / b.job_seconds(epochs) for a, b in pairs])[0]
    verdict: Verdict = "unconfirmed" if whole >= LEAST_GAIN and len(pairs) < _LOOKS[-1] else "noisy"
    if low > 1:
        verdict = "faster" if whole >= LEAST_GAIN else "keep"
    elif high < LEAST_GAIN:
        verdict = "keep"
    return Comparison(verdict, speedup, (low, high), len(pairs))


def confirm(
    ledger: Ledger, baseline: Settings, finalists: Sequence[Settings], reserve: float
) -> dict[Settings, Comparison]:
    """Finalists come in order of importance, and share the baseline's trials. `reserve` seconds are left unspent."""
    pairs: dict[Settings, list[tuple[Trial, Trial]]] = {settings: [] for settings in finalists}
    judged: dict[Settings, Comparison] = {}
    running, done = list(pairs), 0
    for look in (look for look in _LOOKS if look <= ledger.options.max_pairs):
        while running and (look - done) * sum(map(ledger.cost, (baseline, *running))) > ledger.left - reserve:
            running.pop()
        while running and done < look:
            order = [baseline, *running][:: -1 if done % 2 else 1]
            trials = {}
            for settings in order:
                trials[settings] = ledger.run(settings, "confirm")
                if trials[settings].status == "budget" or (settings == baseline and not trials[settings].ok):
                    return judged
            running = [settings for settings in running if trials[settings].ok]
            for settings in running:
                pairs[settings].append((trials[baseline], trials[settings]))
            done += 1
        judged |= {settings: judge(pairs[settings], ledger.context.job.epochs) for settings in running}
        running = [settings for settings in running if judged[settings].verdict in {"unconfirmed", "noisy"}]
    return judged

"""Tells a real gain from the luck of having picked the best of many: fresh pairs, in alternating order."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

from yolotune.domain.result import Verdict
from yolotune.domain.settings import Settings
from yolotune.domain.trial import Trial
from yolotune.search.ledger import REPAID, Ledger

LEAST_GAIN = 1.03  # a judgement: less is not worth a change of settings
_LOOKS = (3, 6)
_T_95 = {2: 12.706, 3: 4.303, 4: 3.182, 5: 2.776, 6: 2.571}  # Student's t, two-sided, by the number of pairs


def interval(ratios: Sequence[float]) -> tuple[float, float, float]:
    """The geometric mean of two to six ratios, and the ends of its 95% interval."""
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


def _at_stake(ledger: Ledger, baseline: Settings, settings: Settings, so_far: Comparison) -> bool:
    job_seconds = ledger.timed(baseline)[-1].job_seconds(ledger.context.job.epochs)
    trials = (_LOOKS[-1] - so_far.pairs) * (ledger.cost(baseline) + ledger.cost(settings))
    return job_seconds * (1 - 1 / so_far.speedup) > REPAID * trials


def confirm(
    ledger: Ledger, baseline: Settings, finalists: Sequence[Settings], reserve: float
) -> dict[Settings, Comparison]:
    """Finalists come in order of importance, and share the baseline's trials.

    `reserve` seconds are left unspent, unless the first finalist needs them.
    """
    pairs: dict[Settings, list[tuple[Trial, Trial]]] = {settings: [] for settings in finalists}
    judged: dict[Settings, Comparison] = {}
    running, done = list(pairs), 0

    def fits(look: int, some: Sequence[Settings]) -> bool:
        return (look - done) * sum(map(ledger.cost, (baseline, *some))) <= ledger.left - reserve

    looks = [look for look in _LOOKS if look <= ledger.options.max_pairs]
    if looks and not fits(looks[0], running[:1]):
        reserve = 0.0
    # Two pairs can settle only a large gain. They replace the other looks, so that false wins stay as rare.
    if looks and not fits(looks[0], running[:1]):
        looks = [2]
    for look in looks:
        while running and not fits(look, running):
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
        if finalists and finalists[0] not in running:  # the rest go on alone only where the job repays the time
            running = [settings for settings in running if _at_stake(ledger, baseline, settings, judged[settings])]
    return judged

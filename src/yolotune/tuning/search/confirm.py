"""Confirms that a gain is real, by timing the finalists against the baseline again, in alternating order.

The best of many noisy trials is partly luck. A round gives each side one process. Processes differ by more than the
windows within one process do, so the evidence is counted in rounds.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, variance

from yolotune.domain.result import Verdict
from yolotune.domain.settings import Settings
from yolotune.domain.trial import WARM, Trial
from yolotune.tuning.predict import footprint
from yolotune.tuning.search.ledger import REPAID, Ledger

LEAST_GAIN = 1.03  # chosen by judgement: a smaller gain is not worth a change of settings
LARGE_GAIN = 1.25  # only a finalist for which screening predicts this gain may win before the third round
_LOOKS = (1, 2, 3, 6)  # the rounds after which a verdict may be reached
ENOUGH_ROUNDS = 3  # the rounds needed to estimate the spread from the rounds themselves
# With fewer rounds, assume at least this spread in log time for one process, and count that as this many rounds. Fresh
# trials of the same settings in the recorded grids differ by about as much. One round then confirms a gain of about
# 1.4× or more.
_LEAST_SPREAD, _PRIOR_ROUNDS = 0.05, 2
# A large gain is measured in one round, so a long job gets longer windows: a window of a few steps reads too slow,
# because idle cores take time to speed up. Both values were chosen by judgement.
_MOST_STRETCH, _WORTH_KNOWING = 3, 0.002  # the largest factor on a window, and the share of the job's time it may add
_T_95 = {2: 4.303, 3: 3.182, 4: 2.776, 5: 2.571}  # Student's t, two-sided, by degrees of freedom
Round = Sequence[tuple[Trial, Trial]]
"""The baseline's and a finalist's windows, from one process of each."""


def interval(rounds: Sequence[Sequence[float]], spread: float = _LEAST_SPREAD) -> tuple[float, float, float]:
    """Return the geometric mean of the ratios from one to six rounds, and the ends of its 95% interval."""
    logs = [[math.log(ratio) for ratio in ratios] for ratios in rounds]
    means = [fmean(each) for each in logs]
    mean, freedom = fmean(means), len(means) - 1
    squares = sum((each - mean) ** 2 for each in means)
    if len(means) < ENOUGH_ROUNDS:
        of_windows = max((variance(each) / len(each) for each in logs if len(each) > 1), default=0.0)
        squares += _PRIOR_ROUNDS * (2 * max(spread, _LEAST_SPREAD) ** 2 + of_windows)
        freedom += _PRIOR_ROUNDS
    half = _T_95[freedom] * math.sqrt(squares / freedom / len(means))
    return math.exp(mean), math.exp(mean - half), math.exp(mean + half)


@dataclass(frozen=True)
class Comparison:
    verdict: Verdict
    speedup: float
    interval: tuple[float, float]
    pairs: int
    rounds: tuple[int, ...] = ()


def judge(rounds: Sequence[Round], epochs: int, spread: float = _LEAST_SPREAD, may_win: bool = True) -> Comparison:
    """Compare a finalist with the baseline. To win, it needs faster epochs and a faster job, set-up included."""
    of_epochs = [[(a.epoch_seconds or 0) / (b.epoch_seconds or 1) for a, b in pairs] for pairs in rounds]
    speedup, low, high = interval(of_epochs, spread)
    whole = interval([[a.job_seconds(epochs) / b.job_seconds(epochs) for a, b in pairs] for pairs in rounds])[0]
    verdict: Verdict = "unconfirmed" if whole >= LEAST_GAIN and len(rounds) < _LOOKS[-1] else "noisy"
    if low > 1 and may_win:
        verdict = "faster" if whole >= LEAST_GAIN else "keep"
    elif high < LEAST_GAIN:
        verdict = "keep"
    return Comparison(
        verdict, speedup, (low, high), sum(map(len, rounds)), tuple(pairs[0][0].round for pairs in rounds)
    )


class Confirmation:
    """Runs the rounds of confirmation. The finalists share the baseline's trials.

    `expected` holds each finalist's predicted gain, with the most important finalist first.
    """

    def __init__(self, ledger: Ledger, baseline: Settings, expected: Mapping[Settings, float]) -> None:
        self._ledger, self._baseline, self._expected = ledger, baseline, expected
        self._rounds: dict[Settings, list[Round]] = {settings: [] for settings in expected}
        self._done = 0

    def _side_by_side(self, finalists: Sequence[Settings]) -> bool:
        return footprint.fit_together(self._ledger.context, [self._baseline, *finalists], self._ledger.trials)

    def _process(self, settings: Settings, number: int) -> int:
        """Return the process number for these settings in round `number`.

        In round 1, a finalist reuses its stress test's process. If a large gain is expected, the baseline may reuse its
        process from screening.
        """
        durations, large = self._ledger.durations, max(self._expected.values()) >= LARGE_GAIN
        saved = durations.trial(settings, number) - durations.trial(settings, WARM)
        borrows = settings == self._baseline and number == 1 and large and saved > 2 * durations.window(settings)
        return WARM if borrows else number

    def cost(self, look: int, finalists: Sequence[Settings]) -> float:
        """Estimate the seconds for the rounds up to `look`, after the finalists have been stress-tested."""
        ledger, durations, sides = self._ledger, self._ledger.durations, {self._baseline, *finalists}
        fresh = sum(durations.trial(settings, None) for settings in sides)
        if self._done or not self._side_by_side(finalists):
            return (look - self._done) * fresh
        first = sum(
            durations.window(s)
            + (
                durations.trial(s, self._process(s, 1))
                if s == self._baseline or ledger.stress_test_of(s)
                else durations.after_stress_test(s)
            )
            for s in sides
        )
        return first + (look - 1) * fresh

    def _job_seconds(self) -> float:
        return self._ledger.timed(self._baseline)[-1].job_seconds(self._ledger.context.job.epochs)

    def _alternates(self, finalists: Sequence[Settings]) -> bool:
        """Return whether each side gets two windows in the next round: baseline, finalist, finalist, baseline."""
        return not self._done and self._side_by_side(finalists)

    def _stretch(self, finalists: Sequence[Settings], reserve: float) -> int:
        """Return the factor on the next round's windows. It is fixed in advance, so results cannot affect it."""
        if not self._alternates(finalists) or max(self._expected[settings] for settings in finalists) < LARGE_GAIN:
            return 1
        unneeded = self._ledger.left - reserve - self.cost(ENOUGH_ROUNDS, finalists)
        seconds = max(0.0, min(unneeded, _WORTH_KNOWING * self._job_seconds()))
        there_and_back = 2 * sum(map(self._ledger.durations.timed_seconds, [self._baseline, *finalists]))
        return min(_MOST_STRETCH, 1 + int(seconds / there_and_back))

    def _run_round(self, finalists: list[Settings], reserve: float) -> list[Settings] | None:
        """Run one round. Return the finalists that ran, or None if there can be no more rounds."""
        alternates, stretch = self._alternates(finalists), self._stretch(finalists, reserve)
        self._done += 1
        self._ledger.round += 1
        order = [self._baseline, *finalists]
        processes = {settings: self._process(settings, self._done) for settings in order}
        pairs: dict[Settings, list[tuple[Trial, Trial]]] = {settings: [] for settings in finalists}
        # If only one process fits in memory, begin with the last finalist, whose stress test process is still alive.
        for step in (1, -1) if alternates else (-1 if self._done % 2 else 1,):
            trials = {}
            for settings in [self._baseline, *pairs][::step]:
                trials[settings] = trial = self._ledger.run(settings, "confirm", processes[settings], stretch=stretch)
                if trial.status == "budget" or (settings == self._baseline and not trial.ok):
                    return None
            pairs = {s: [*earlier, (trials[self._baseline], trials[s])] for s, earlier in pairs.items() if trials[s].ok}
            if not pairs:
                return None
        for settings, timed in pairs.items():
            self._rounds[settings].append(timed)
        return list(pairs)

    def _repays_more_rounds(self, settings: Settings, so_far: Comparison) -> bool:
        ledger, cost = self._ledger, self.cost(next((n for n in _LOOKS if n > self._done), self._done), [settings])
        return cost < ledger.left and self._job_seconds() * (1 - 1 / so_far.speedup) > REPAID * cost

    def run(self, spread: float, reserve: float) -> dict[Settings, Comparison]:
        """Run rounds until each finalist has a verdict or the time runs out, and return the comparisons.

        `spread` is the noise seen in screening. `reserve` seconds stay unspent, unless the first finalist needs them.
        """
        ledger, running, judged = self._ledger, list(self._expected), {}
        if not running or ledger.options.max_pairs < ENOUGH_ROUNDS:
            return {}
        first = running[0]
        if self.cost(ENOUGH_ROUNDS, [first]) > ledger.left - reserve:
            reserve = 0.0
        # If three rounds do not fit, an earlier verdict replaces the third round's, so false wins stay as rare.
        pressed = self.cost(ENOUGH_ROUNDS, [first]) > ledger.left
        for look in (look for look in _LOOKS if look <= ledger.options.max_pairs):
            while running and self.cost(look, running) > ledger.left - reserve:
                running.pop()
            while running and self._done < look:
                running = self._run_round(running, reserve) or []
            for settings in running:
                may_win = look >= ENOUGH_ROUNDS or pressed or self._expected[settings] >= LARGE_GAIN
                judged[settings] = judge(self._rounds[settings], ledger.context.job.epochs, spread, may_win)
            running = [settings for settings in running if judged[settings].verdict in {"unconfirmed", "noisy"}]
            if first not in running:  # the others continue only if the job saves enough
                running = [settings for settings in running if self._repays_more_rounds(settings, judged[settings])]
        return judged

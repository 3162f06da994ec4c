"""Times the leader without each of its changes, so that a change stays only if it has earned its place."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from yolotune.domain.settings import Settings
from yolotune.tuning.search.changes import MOST_TIMINGS, alters_training
from yolotune.tuning.search.ledger import REPAID
from yolotune.tuning.search.screening import Screening
from yolotune.tuning.search.space import Space


class _Comparison(NamedTuple):
    name: str
    leader: Settings
    without: Settings
    seconds: float


class Trimming:
    def __init__(self, screening: Screening, space: Space) -> None:
        self._screening, self._ledger, self._space = screening, screening.ledger, space
        self._changes = screening.changes(space)
        self._given_up: set[Settings] = set()

    def _untimed(self, leader: Settings) -> list[tuple[str, Settings]]:
        """Return each change that was not timed alone, with the leader without it. The least promising come first."""
        measured, belief = self._changes.measured(leader), self._screening.belief()
        untimed = [(name, each) for name, each in self._changes.undone(leader).items() if name not in measured]
        untimed = [(name, each) for name, each in untimed if not self._ledger.speedups(leader, each)]
        return sorted(untimed, key=lambda pair: belief.log_time(pair[1]))

    def cost(self) -> float:
        """Estimate the seconds that it takes to time the leader's changes that alter the training."""
        if not (leader := self._screening.advisable(self._space)):
            return 0.0
        return sum(
            self._ledger.pair_cost(each, leader) for name, each in self._untimed(leader) if alters_training(name)
        )

    def _is_in_doubt(self, leader: Settings, name: str, without: Settings) -> bool:
        """Return whether noise may have decided on this change, so that both sides are worth timing again.

        That is so if it is about to be dropped although the other trials speak for it, or if the job is long.
        """
        ledger, belief = self._ledger, self._screening.belief()
        if not (speedups := ledger.speedups(leader, without)) or len(ledger.timed(without)) >= MOST_TIMINGS:
            return False
        noise = belief.noise / len(ledger.timed(without))
        is_close = abs(math.log(speedups[1] / self._changes.least_gain(leader, name, without))) < noise
        repaid = self._repays(leader, noise, ledger.cost(leader) + ledger.cost(without))
        return self._changes.is_disputed(leader, name, without) or (is_close and repaid)

    def _repays(self, leader: Settings, share: float, seconds: float) -> bool:
        """Return whether this share of the job's time is worth trials of so many seconds."""
        return share * math.exp(self._screening.belief().log_time(leader)) > REPAID * seconds

    def _due(self) -> Iterator[_Comparison]:
        ledger, best = self._ledger, self._screening.fastest_advisable(self._space)
        for leader in dict.fromkeys((best, self._changes.trimmed(best))) if best else ():
            for name, without in self._changes.undone(leader).items():
                if self._is_in_doubt(leader, name, without):
                    yield _Comparison(name, leader, without, ledger.cost(leader) + ledger.cost(without))
        if best:
            for name, without in self._untimed(leader := self._changes.trimmed(best)):
                yield _Comparison(name, leader, without, ledger.pair_cost(without, leader))

    def _is_affordable(self, due: _Comparison, to_finish: float) -> bool:
        """Return whether there is time for a comparison.

        A change that keeps the training as it is costs the user nothing, so it gets only spare time, if repaid.
        """
        ledger = self._ledger
        if due.without in self._given_up or ledger.is_too_long(due.without):
            return False
        if alters_training(due.name) or ledger.speedups(due.leader, due.without):
            return due.seconds + to_finish <= ledger.left
        repaid = self._repays(due.leader, self._screening.belief().noise, due.seconds)
        return repaid and due.seconds + to_finish <= ledger.spare

    def run(self, spaces: list[Space]) -> None:
        ledger = self._ledger
        while True:
            to_finish = self._screening.seconds_to_finish(spaces)
            due = (each for each in self._due() if self._is_affordable(each, to_finish))
            if not (found := next(due, None)):
                return
            leader, without = found.leader, found.without
            if ledger.speedups(leader, without):
                timed = ledger.run(without).ok and ledger.run(leader).ok
            else:
                ledger.time_pair(without, leader)
                timed = bool(ledger.speedups(leader, without))
            if not timed:
                self._given_up.add(without)

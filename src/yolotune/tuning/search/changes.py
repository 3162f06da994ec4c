"""Tells what each of a candidate's changes gains, by comparing it with the same settings without that change."""

import math
from collections.abc import Callable

from yolotune import knobs
from yolotune.domain.result import Change
from yolotune.domain.settings import Settings
from yolotune.tuning.search.confirm import LARGE_GAIN, LEAST_GAIN
from yolotune.tuning.search.ledger import Ledger
from yolotune.tuning.search.moves import TIE
from yolotune.tuning.search.space import Space
from yolotune.tuning.search.time_model import TimeModel

MOST_TIMINGS = 3  # of the settings without a change, while its gain is in doubt
_NEAR = 2  # knobs that differ; chosen by judgement


def alters_training(name: str) -> bool:
    return knobs.BY_NAME[name].level == "settings"


class Changes:
    def __init__(self, ledger: Ledger, space: Space, baseline: Settings, belief: Callable[[], TimeModel]) -> None:
        self._ledger, self._space, self._baseline, self._belief = ledger, space, baseline, belief

    def undone(self, settings: Settings) -> dict[str, Settings]:
        """Return the settings without each change, for the changes that they can do without.

        A change that only follows from another, as the threads do from the ranks, is undone with that one.
        """
        names = settings.differences(self._baseline)
        without = {name: self._space.move(settings, name, self._baseline.get(name)) for name in names}
        follow = {other for name, each in without.items() for other in each.differences(settings) if other != name}
        return {
            name: each
            for name, each in without.items()
            if name not in follow and each != settings and self._space.allows(each) and not self._ledger.obstacle(each)
        }

    def least_gain(self, settings: Settings, name: str, without: Settings) -> float:
        """Return the gain with which a change earns its place.

        One that alters the training must gain more, unless undoing it only brings another change in its place.
        """
        is_a_swap = without.differences(settings).keys() & without.differences(self._baseline).keys()
        return LEAST_GAIN if alters_training(name) and not is_a_swap else math.exp(TIE)

    def _falls_short(self, settings: Settings, name: str, without: Settings) -> bool:
        speedups = self._ledger.speedups(settings, without)
        return speedups is not None and speedups[1] < self.least_gain(settings, name, without)

    def is_disputed(self, settings: Settings, name: str, without: Settings) -> bool:
        """Return whether the change's own timing falls short, although the other trials speak for it."""
        believed = self._belief().log_time(without) - self._belief().log_time(settings)
        return self._falls_short(settings, name, without) and believed > math.log(
            self.least_gain(settings, name, without)
        )

    def _has_lost(self, settings: Settings, name: str, without: Settings) -> bool:
        """Return whether the change has not earned its place. A close dispute takes several timings to settle."""
        if not self._falls_short(settings, name, without):
            return False
        speedups, unsettled = self._ledger.speedups(settings, without), len(self._ledger.timed(without)) < MOST_TIMINGS
        may_be_noise = unsettled and speedups and speedups[1] > math.exp(-self._belief().noise)
        return not (may_be_noise and self.is_disputed(settings, name, without))

    def trimmed(self, settings: Settings) -> Settings:
        """Return the settings without the changes that were timed and did not earn their place."""
        for name, without in self.undone(settings).items():
            if self._has_lost(settings, name, without):
                return self.trimmed(without)
        return settings

    def _carries_over(self, change: Change, settings: Settings) -> bool:
        """Return whether a gain that was timed in other settings holds for these.

        It does if others have only been dropped since. So does a large gain of the device's, in settings that are near.
        """
        if settings.differences(self._baseline).items() <= change.settings.differences(self._baseline).items():
            return True
        is_near = len(change.settings.differences(settings)) <= _NEAR
        return is_near and change.speedup >= LARGE_GAIN and knobs.BY_NAME[change.name].part == "device"

    def measured(self, settings: Settings) -> dict[str, Change]:
        """Return the gain of each change that has earned its place, from the nearest settings that show it."""
        changes, found = settings.differences(self._baseline), {}
        screened = dict.fromkeys(trial.requested for trial in self._ledger.timings)
        for each in sorted(screened, key=lambda each: len(each.differences(settings))):
            for name, without in self.undone(each).items():
                is_open = name in changes and name not in found and each.get(name) == changes[name]
                if is_open and (speedups := self._ledger.speedups(each, without)):
                    change = Change(name, speedups[0], each, without)
                    if self._carries_over(change, settings) and not self._falls_short(each, name, without):
                        found[name] = change
        return found

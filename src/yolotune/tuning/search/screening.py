"""Screening: finds settings that run, then changes the bottleneck's knobs while a trial is worth its time."""

import math
from collections.abc import Callable, Iterator, Sequence

from yolotune import knobs
from yolotune.domain.settings import MAIN_KNOBS, Settings
from yolotune.tuning.predict import footprint
from yolotune.tuning.search.changes import Changes
from yolotune.tuning.search.confirm import ENOUGH_ROUNDS, Confirmation
from yolotune.tuning.search.ledger import REPAID, Ledger
from yolotune.tuning.search.moves import TIE, fitted, predicted_best, step_down
from yolotune.tuning.search.space import Space
from yolotune.tuning.search.time_model import TimeModel

# Chosen on the recorded grids and on simulated machines with seeds under 100.
_LATE_PATIENCE = 8  # after screening's share of the budget, a trial must promise this factor more, or repay its time
_OVERTIME = 5  # if the sweep would end late, a trial must repay its time this many times more
_LARGE_GAIN = 0.15  # worth a trial even if that leaves no time to confirm it, unless confirming is nearly free
_GAINS_BY_ROUNDS = {1: 1.6, 2: 1.3, 3: 0.0}  # the smallest gain that this many rounds are likely to confirm
_CONFIG_WEIGHT = 0.6  # the value of a gain for the config, relative to the same gain for the plan
_MARGIN = 1.07  # a safety factor on the time reserved for confirmation
# What counts as nearly free, as a share of a trial in a fresh process.
_NEARLY_FREE, _ALL_NEARLY_FREE = 0.25, 0.7  # for one trial, and for all such trials together
_CHEAPEST = 0.12  # for a trial that runs even if the sweep then ends late
_TINY_GAIN = 0.01  # nearly free trials run only if `patience` is below this

Offer = tuple[Settings, Settings]
"""The settings to try, and the leader that they have to beat."""
Leaders = Sequence[tuple[Space, Settings]]


def _is_always_compared(knob: str, best: Settings) -> bool:
    """Return whether each of the knob's values gets a trial, because the verdict compares them."""
    on_a_gpu = knob == "ranks" or (knob == "accelerations" and not best.accelerations)
    return knob == "device" or (best.kind == "cuda" and on_a_gpu)


class Screening:
    def __init__(self, ledger: Ledger, baseline: Settings) -> None:
        self.ledger, self.baseline = ledger, baseline
        self._explored = 0.0
        self._belief: tuple[int, TimeModel] | None = None

    def _eligible(self, space: Space) -> list[Settings]:
        timed = dict.fromkeys(trial.requested for trial in self.ledger.timings)
        return [settings for settings in timed if space.allows(settings) and not self.ledger.obstacle(settings)]

    def belief(self) -> TimeModel:
        if not self._belief or self._belief[0] != len(self.ledger.trials):
            self._belief = (
                len(self.ledger.trials),
                TimeModel(self.ledger.context, self.ledger.timings, self.ledger.drift()),
            )
        return self._belief[1]

    @property
    def can_confirm(self) -> bool:
        """Whether the baseline runs, so that there is something to confirm a gain against."""
        own = [trial for trial in self.ledger.trials if trial.requested == self.baseline]
        return bool(own) and all(trial.ok for trial in own)

    def changes(self, space: Space) -> Changes:
        return Changes(self.ledger, space, self.baseline, self.belief)

    def best(self, space: Space) -> Settings | None:
        return self._best_of(self._eligible(space))

    def _best_of(self, eligible: Sequence[Settings]) -> Settings | None:
        """Return the fastest settings. A tie goes to the fewest changes, and then to the least memory."""
        if not eligible:
            return None
        belief, context = self.belief(), self.ledger.context
        fastest = min(map(belief.log_time, eligible))
        tied = [settings for settings in eligible if belief.log_time(settings) <= fastest + TIE]
        return min(tied, key=lambda s: (len(s.differences(self.baseline)), footprint.project(context, s).ram_bytes))

    def try_first_guess(self, space: Space) -> None:
        """Time the predicted best settings in the space, if nothing that has run is allowed and fits."""
        ledger = self.ledger
        if self._eligible(space) or not ledger.timings:
            return
        if start := step_down(space, space.enter(self.baseline), ledger.obstacle):
            belief = self.belief()
            settings = predicted_best(space, start, belief.rates, ledger.obstacle, belief.log_time)
            gain = 1 - math.exp(belief.log_time(settings) - belief.log_time(start))
            if gain > ledger.options.patience and 2 * ledger.cost(settings) < ledger.left:
                ledger.run(settings)

    def try_hint(self, space: Space, hint: Settings) -> None:
        """Try the device settings that were best for another job on this machine, with a loader to suit this job."""
        ledger, settings = self.ledger, self.best(space)
        if not settings or hint.device != settings.device:
            return
        for knob in sorted(knobs.KNOBS, key=lambda knob: knob.name != "ranks"):  # ranks first, as they move other knobs
            if knob.part == "device" and (value := hint.get(knob.name)) in space.values(knob.name, settings):
                moved = space.move(settings, knob.name, value)
                quick = knob.cost.setup_seconds(space.context, moved) <= knob.cost.setup_seconds(
                    space.context, settings
                )
                settings = moved if quick and space.allows(moved) else settings
        settings = fitted(space, settings, self.belief().rates, ledger.obstacle)
        if not (ledger.timed(settings) or ledger.obstacle(settings)) and 4 * ledger.cost(settings) < ledger.left:
            ledger.run(settings)

    def find_settings_that_run(self, space: Space, start: Settings) -> bool:
        """Step down from `start` until something in the space runs."""
        while not self._eligible(space):
            settings = step_down(space, start, self.ledger.obstacle)
            if settings is None or self.ledger.cost(settings) >= self.ledger.left:
                return False
            if self.ledger.run(settings).status == "budget":
                return False
        return True

    def _moves(self, space: Space, best: Settings, belief: TimeModel) -> Iterator[Settings]:
        rates, obstacle = belief.rates, self.ledger.obstacle
        eligible = self._eligible(space)
        # The runner-up may have another bottleneck, and so a way forward that the leader lacks.
        for start in (best, *sorted((s for s in eligible if s != best), key=belief.log_time)[:1]):
            yield predicted_best(space, start, rates, obstacle, belief.log_time)
        yield from eligible
        for knob, moved in space.neighbours(best):
            for settings in dict.fromkeys((moved, fitted(space, moved, rates, obstacle))):
                limiting = knob.part == "device" and not rates.loader_limited(best)
                ratio = rates.job_seconds(settings) / rates.job_seconds(best)
                # The rate model is least accurate when workers and compute threads share cores.
                shares_cores = best.kind == "cpu" and settings.workers != best.workers and settings.workers <= 2
                if limiting or shares_cores or ratio < 1 - TIE:
                    yield settings

    def _required(self, space: Space, best: Settings, belief: TimeModel) -> Iterator[Settings]:
        """Yield the trials that must run whatever they promise: values the user listed, and reported comparisons."""
        tried, options = [trial.requested for trial in self.ledger.trials], self.ledger.options
        for knob, moved in space.neighbours(best):
            asked = options.exhaustive or (options.try_listed and knob.name in options.candidates)
            asked = asked and knob.name not in MAIN_KNOBS  # which have their own trials
            reported = _is_always_compared(knob.name, best)
            if (asked or reported) and all(other.get(knob.name) != moved.get(knob.name) for other in tried):
                # Refit the workers: with one rank's share of them, a single GPU would starve and look too slow.
                yield fitted(space, moved, belief.rates, self.ledger.obstacle) if reported else moved

    def _confirmation_reserve(self, finalists: Sequence[Settings], belief: TimeModel, room: float) -> float:
        """Return the seconds to reserve for confirming all finalists, or else only the last. 0 if neither fits."""
        ledger = self.ledger
        if not (finalists and self.can_confirm) or ledger.options.max_pairs < ENOUGH_ROUNDS:
            return 0.0

        gains = {s: math.exp(belief.log_time(self.baseline) - belief.log_time(s)) for s in reversed(finalists)}
        plan, confirmation = finalists[-1], Confirmation(ledger, self.baseline, gains)
        rounds = next(count for count, least in _GAINS_BY_ROUNDS.items() if gains[plan] >= least)
        fallback = (
            0.0 if self.baseline in finalists or rounds < ENOUGH_ROUNDS else ledger.stress_test_cost([self.baseline])
        )
        costs = [confirmation.cost(rounds, finalists) + fallback, confirmation.cost(rounds, [plan])]
        return next((_MARGIN * cost for cost in costs if _MARGIN * cost <= room), 0.0)

    def seconds_to_finish(self, spaces: Sequence[Space], confirming: bool = True) -> float:
        """Estimate the seconds that the present leaders need for their stress tests and their confirmation."""
        finalists = [best for space in spaces if (best := self.best(space))]
        stress_tests = self.ledger.stress_test_cost(finalists)
        room = self.ledger.left - stress_tests
        return stress_tests + (self._confirmation_reserve(finalists, self.belief(), room) if confirming else 0.0)

    def _least_gain(self, settings: Settings, leader: Settings, belief: TimeModel, to_finish: float) -> float:
        """Return the gain that a trial must promise, as a share of the job's time. Cheaper trials may promise less.

        The bar falls as the job gets longer, so a long job is screened for longer.
        """
        ledger, options = self.ledger, self.ledger.options
        least, fresh, cost = max(1e-4, options.patience), ledger.fresh_cost(leader), ledger.cost(settings)
        repaying = REPAID * fresh / math.exp(belief.log_time(leader))
        if cost + to_finish > ledger.spare:
            least, cost = max(least, min(_LARGE_GAIN, _OVERTIME * repaying)), max(cost, _NEARLY_FREE * fresh)
        elif ledger.spent > options.screen_share * options.budget:
            least = min(_LATE_PATIENCE * least, max(least, repaying))
        # A repeat in the same process says nothing of how processes differ, and so gets no discount.
        return least * max(cost / fresh, 1.0 if ledger.timed(settings) else min(1.0, options.patience))

    def _nearly_free(self, leaders: Leaders, belief: TimeModel, to_finish: float, set_aside: float) -> Offer | None:
        """Pick an untried neighbour of a leader that is nearly free to time, even if no gain is predicted.

        This applies only if starting a process is most of a trial's time.
        """
        ledger, tried = self.ledger, {trial.requested for trial in self.ledger.trials}
        fresh = ledger.fresh_cost(leaders[-1][1])
        if ledger.durations.window(leaders[-1][1]) > _NEARLY_FREE * fresh or ledger.options.patience >= _TINY_GAIN:
            return None
        in_time = max(ledger.spare - to_finish, min(_CHEAPEST * fresh, ledger.left - to_finish))
        in_time = min(in_time, ledger.left - to_finish - set_aside)
        most = min(_NEARLY_FREE * fresh, in_time, _ALL_NEARLY_FREE * fresh - self._explored)
        untried = [
            (moved, best)
            for space, best in leaders
            for knob, moved in space.neighbours(best)
            if knob.part != "validation" and moved not in tried and ledger.cost(moved) < most
        ]
        offers = (offer for offer in untried if not ledger.obstacle(offer[0]))
        if offer := max(offers, key=lambda offer: belief.expected_gain(*offer), default=None):
            self._explored += ledger.cost(offer[0])
        return offer

    def _next(self, spaces: Sequence[Space], set_aside: float) -> Offer | None:
        ledger, belief = self.ledger, self.belief()
        leaders = [(space, best) for space in spaces if (best := self.best(space))]
        finalists = [best for _, best in leaders]
        stress_tests = ledger.stress_test_cost(finalists)
        room = ledger.left - stress_tests
        reserve = self._confirmation_reserve(finalists, belief, room)

        def affordable(settings: Settings, reserve: float) -> bool:
            fits = ledger.cost(settings) + reserve <= room
            return fits and not (ledger.obstacle(settings) or ledger.is_too_long(settings))

        offers = []
        for space, best in leaders:
            for settings in dict.fromkeys(self._moves(space, best, belief)):
                gain = belief.expected_gain(settings, best) * (_CONFIG_WEIGHT if space.stock and len(spaces) > 1 else 1)
                outweighs = gain >= _LARGE_GAIN and reserve > _NEARLY_FREE * ledger.cost(settings)
                if settings != best and affordable(
                    settings, 0 if outweighs else reserve + set_aside * (gain < _LARGE_GAIN)
                ):
                    least = self._least_gain(settings, finalists[-1], belief, stress_tests + reserve)
                    offers.append(((1 - math.exp(-gain)) / least, gain, (settings, best)))
        # Take a large gain first, and look for small gains around it later. But if it needs a new process, first run
        # the trials that are nearly free in this one.
        _, gain, offer = max(
            (each for each in offers if each[0] > 1),
            key=lambda each: (each[1] * (each[1] > _LARGE_GAIN), each[0]),
            default=(0.0, 0.0, None),
        )
        required = (
            (s, best) for space, best in leaders[::-1] for s in self._required(space, best, belief) if affordable(s, 0)
        )
        if not leaders:
            return None
        if offer and gain > _LARGE_GAIN:
            restarts = knobs.scope(ledger.context, offer[1], offer[0]) == "process"
            return (
                restarts
                and self._nearly_free(leaders, belief, stress_tests + reserve + ledger.cost(offer[0]), set_aside)
            ) or offer
        if due := next(required, None):
            return due
        if offer and ledger.cost(offer[0]) < _NEARLY_FREE * ledger.fresh_cost(finalists[-1]):
            return offer
        return self._nearly_free(leaders, belief, stress_tests + reserve, set_aside) or offer

    def screen(self, spaces: Sequence[Space], set_aside: Callable[[], float]) -> None:
        """Run trials while they are worth their time. Only a large gain may use the seconds that are set aside."""
        while self.ledger.timings and (offer := self._next(spaces, set_aside())):
            if self.ledger.run(offer[0], rival=offer[1]).status == "budget":
                return

    def fastest_advisable(self, space: Space) -> Settings | None:
        """Return the best settings. If the baseline is an option, skip those that were not measured to beat it."""
        eligible = self._eligible(space)
        if self.baseline in eligible:
            faster = [s for s in eligible if min(self.ledger.speedups(s, self.baseline) or (0,)) > 1]
            eligible = [self.baseline, *faster]
        return self._best_of(eligible)

    def advisable(self, space: Space) -> Settings | None:
        """Return the best settings, without the changes that were timed and did not earn their place."""
        best = self.fastest_advisable(space)
        return best and self.changes(space).trimmed(best)

    def stress_tested_best(self, space: Space) -> Settings | None:
        """Return the best settings that pass a stress test, or that there is no time left to stress-test."""
        ledger, last = self.ledger, space.enter(self.baseline)
        while self.find_settings_that_run(space, last):
            best = self.advisable(space)
            assert best
            ledger.stress_test(best)
            if not ledger.obstacle(best):
                return best
            last = best
            lighter = step_down(space, best, ledger.obstacle)
            if (
                lighter
                and not ledger.timed(lighter)
                and ledger.cost(lighter) + ledger.stress_test_cost([lighter]) < ledger.left
            ):
                ledger.run(lighter)
        return None

"""The trials so far, and the time that they have used."""

from collections.abc import Sequence

from yolotune.domain.job import Context
from yolotune.domain.options import Options
from yolotune.domain.settings import Settings
from yolotune.domain.trial import Measure, Purpose, Request, Status, Trial
from yolotune.search import failures, footprint, knobs
from yolotune.search.rates import COMPILE_SECONDS

REPAID = 4  # an optional trial should save the job this many times its own seconds
_GRACE = 1.05  # a burst that was started in time may run this far past the budget
_FAILURE_SECONDS = 0.5  # so that failures which take no time still use up the budget


class Ledger:
    def __init__(self, context: Context, options: Options, measure: Measure, spent: float = 0.0) -> None:
        self.context, self.options, self._measure = context, options, measure
        self.trials: list[Trial] = []
        self.spent = spent
        self._obstacles: dict[Settings, tuple[Status, str] | None] = {}

    @property
    def left(self) -> float:
        return self.options.budget - self.spent

    @property
    def timings(self) -> list[Trial]:
        """The trials whose rates count. A soak's do not: it trains on the densest images."""
        return [trial for trial in self.trials if trial.ok and trial.purpose != "soak"]

    def timed(self, settings: Settings) -> list[Trial]:
        return [trial for trial in self.timings if trial.requested == settings]

    def soak_of(self, settings: Settings) -> Trial | None:
        return next((t for t in self.trials if t.ok and t.purpose == "soak" and t.requested == settings), None)

    def run(self, settings: Settings, purpose: Purpose = "screen") -> Trial:
        repeat = sum(trial.requested == settings and trial.purpose == purpose for trial in self.trials)
        limit = self.options.budget * _GRACE - self.spent
        stock = knobs.is_stock(self.context, settings)
        trial = self._measure(Request(settings, stock, purpose, repeat, self.options.window, limit))
        self.trials.append(trial)
        self.spent += trial.wall_seconds if trial.ok else max(trial.wall_seconds, _FAILURE_SECONDS)
        self._obstacles.clear()
        return trial

    def cost(self, settings: Settings) -> float:
        """The seconds that a burst of these settings should take."""
        if not self.timings:
            return 0.0
        nearest = min(reversed(self.timings), key=lambda trial: len(trial.requested.differences(settings)))
        known = nearest.requested
        step = known.batch / (nearest.images_per_second or 1)
        growth = (
            settings.batch
            / known.batch
            * knobs.device_speed(self.context, known)
            / knobs.device_speed(self.context, settings)
        )
        # A burst takes about five steps' time, or its window if that is longer.
        steps = max(5 * step * growth, self.options.window) - max(5 * step, self.options.window)
        compiling = COMPILE_SECONDS[settings.kind] * (settings.compile and not known.compile)
        return max(nearest.wall_seconds + steps, nearest.wall_seconds / 2) + compiling

    def soak_cost(self, candidates: Sequence[Settings]) -> float:
        return sum(1.1 * self.cost(settings) for settings in set(candidates) if not self.soak_of(settings))

    def obstacle(self, settings: Settings) -> tuple[Status, str] | None:
        """Why these settings cannot be an answer: a failure that covers them, or the full job's footprint."""
        if settings not in self._obstacles:
            passed = [trial.requested for trial in self.timings]
            failed = (t for t in self.trials if not t.ok and failures.rules_out(self.context, t, settings, passed))
            found = next(((trial.status, trial.message) for trial in failed), None)
            misfit = footprint.misfit(self.context, settings, self.options.headroom, self.trials)
            # Until something has run, a process's own memory is a guess, and only a trial can refuse it.
            if misfit and not passed and misfit[0] in {"gpu_oom", "host_oom"} and settings.cache != "ram":
                misfit = None
            self._obstacles[settings] = found or misfit
        return self._obstacles[settings]

"""The trials so far, and the time that they have used."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import fmean

from yolotune import knobs
from yolotune.domain.job import Context
from yolotune.domain.options import LONGEST_SHARE, Options
from yolotune.domain.settings import Settings
from yolotune.domain.trial import STRESS_TEST, WARM, Measure, Purpose, Request, Status, Trial
from yolotune.tuning.predict import footprint
from yolotune.tuning.search import failures
from yolotune.tuning.search.durations import Durations

REPAID = 4  # an optional trial should save the job this many times its own duration; chosen by judgement
GRACE = 1.05  # a trial that started in time may run until this multiple of the budget
_FAR_LONGER = 1.5  # times as long as the baseline's trial; chosen by judgement
_LIKELY_GAIN = 1.5  # what a sweep is assumed to find; a guess, below the plans' gains in the benchmarks
_FAILURE_SECONDS = 0.5  # so that failures which take no time still use up the budget


def needed_minutes(trial_seconds: float) -> int:
    """Estimate the budget for a few screening trials, two stress tests and a confirmation.

    `trial_seconds` is the time of one trial in a fresh process.
    """
    return math.ceil(12 * trial_seconds / 60)


def budget_pays(seconds: float, job_seconds: float | None, speedup: float | None = None) -> bool:
    """Return whether a sweep of this length is shorter than the time that its gain would save the job."""
    gain = speedup if speedup and speedup > 1 else _LIKELY_GAIN
    return seconds < (job_seconds or math.inf) * (1 - 1 / gain)


class Ledger:
    def __init__(self, context: Context, options: Options, measure: Measure, spent: float = 0.0) -> None:
        self.context, self.options, self._measure = context, options, measure
        self.trials: list[Trial] = []
        self.spent, self.durations = spent, Durations(context, options)
        self.round = 0
        """The latest round of confirmation."""
        self._obstacles: dict[Settings, tuple[Status, str] | None] = {}

    @property
    def left(self) -> float:
        return self.options.budget - self.spent

    @property
    def spare(self) -> float:
        """The seconds left until the sweep's target end. The rest of the budget is kept for large gains.

        The target is half of the budget, or twice screening's share if that is more.
        """
        return min(1.0, max(0.5, 2 * self.options.screen_share)) * self.options.budget - self.spent

    @property
    def timings(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.timed]

    def timed(self, settings: Settings) -> list[Trial]:
        return [trial for trial in self.timings if trial.requested == settings]

    def stress_test_of(self, settings: Settings) -> Trial | None:
        return next((t for t in self.trials if t.ok and t.purpose == STRESS_TEST and t.requested == settings), None)

    def _measure_once(
        self, settings: Settings, purpose: Purpose, process: int, rival: Settings | None = None, stretch: int = 1
    ) -> Trial:
        repeat = sum(trial.requested == settings and trial.purpose == purpose for trial in self.trials)
        limit = self.options.budget * GRACE - self.spent
        stock = knobs.is_stock(self.context, settings)
        expected = (
            self.durations.stress_test(settings) if purpose == STRESS_TEST else self.durations.trial(settings, process)
        )
        to_beat = min((t.images_per_second or 0.0 for t in self.timed(rival)), default=None) if rival else None
        window = self.options.window if stretch == 1 else stretch * self.durations.timed_seconds(settings)
        expected += window - self.options.window
        request = Request(settings, stock, purpose, repeat, window, limit, process, expected or None, to_beat)
        trial = replace(self._measure(request), round=self.round if purpose == "confirm" else 0)
        self.durations.saw(request, trial, self.trials)
        if trial.epoch_seconds and not self.timings:
            self.context = self.context.for_epochs_of(trial.epoch_seconds)
        self.trials.append(trial)
        self.spent += trial.wall_seconds if trial.ok else max(trial.wall_seconds, _FAILURE_SECONDS)
        self._obstacles.clear()
        return trial

    def run(
        self,
        settings: Settings,
        purpose: Purpose = "screen",
        process: int = WARM,
        rival: Settings | None = None,
        stretch: int = 1,
    ) -> Trial:
        """Run and record a trial whose window lasts `stretch` times as long as usual.

        In a resumed sweep, the first new timing is followed by the baseline's, to show how the machine has drifted.
        """
        trial = self._measure_once(settings, purpose, process, rival, stretch)
        passed = tuple(use.name for use in trial.accelerations if use.name in settings.accelerations and not use.reason)
        if trial.status == "crash":
            passed = tuple(a.name for a in knobs.accelerations(settings) if not (a.can_end_the_process or a.setting))
        if (
            trial.status in {"altered", "crash"}
            and () != passed != settings.accelerations
            and self.cost(settings) < self.left
        ):
            self.run(settings.but(accelerations=passed))  # retry the bundle without the acceleration that failed
        if trial.ok and purpose == "screen":
            first = self.timings[0].requested
            while not any(t.sweep_id == trial.sweep_id for t in self.timed(first)) and self.cost(first) < self.left:
                if not self._measure_once(first, "screen", WARM).reused:
                    break
        return trial

    def _mean_logs(self, settings: Settings, seconds: Callable[[Trial], float]) -> dict[str, float]:
        logs = defaultdict(list)
        for trial in (trial for trial in self.timed(settings) if trial.purpose == "screen"):
            logs[trial.sweep_id].append(math.log(seconds(trial)))
        return {sweep_id: fmean(values) for sweep_id, values in logs.items()}

    def _job_seconds(self, trial: Trial) -> float:
        return trial.job_seconds(self.context.job.epochs)

    def drift(self) -> dict[str, float]:
        """Return how much slower the machine was in each of the journal's sweeps than in the latest, in log time."""
        logs = self._mean_logs(self.timings[0].requested, self._job_seconds)
        return {sweep_id: value - [*logs.values()][-1] for sweep_id, value in logs.items()}

    def speedups(self, settings: Settings, over: Settings) -> tuple[float, float] | None:
        """Return the speed-up of an epoch and of the whole job, from the sweeps that screened both settings."""
        ratios = []
        for seconds in (lambda trial: trial.epoch_seconds, self._job_seconds):
            ours, theirs = self._mean_logs(settings, seconds), self._mean_logs(over, seconds)
            if not (shared := ours.keys() & theirs.keys()):
                return None
            ratios.append(math.exp(fmean(theirs[sweep_id] - ours[sweep_id] for sweep_id in shared)))
        return ratios[0], ratios[1]

    def _next_of_pair(self, settings: Settings, against: Settings) -> Settings:
        """Return the side that a comparison lacks. A side that comes from an earlier sweep must be timed again."""
        lacking = [side for side in (against, settings) if not self.timed(side)]
        return lacking[0] if lacking else settings if self.timed(settings)[-1].reused else against

    def pair_cost(self, settings: Settings, against: Settings) -> float:
        """Estimate the seconds that it takes until these two can be compared."""
        if self.speedups(settings, against):
            return 0.0
        lacking = {side for side in (settings, against) if not self.timed(side)}
        return sum(map(self.cost, lacking or [self._next_of_pair(settings, against)]))

    def time_pair(self, settings: Settings, against: Settings) -> None:
        """Screen what is lacking until these two can be compared, or a trial fails."""
        while not self.speedups(settings, against):
            side = self._next_of_pair(settings, against)
            if not self.run(side, rival=against if side == settings else settings).ok:
                return

    def is_too_long(self, settings: Settings) -> bool:
        """Return whether one trial of these settings would eat the budget, and take far longer than the baseline's."""
        seconds = self.cost(settings) - knobs.setup_seconds(self.context, settings)
        return seconds > max(LONGEST_SHARE * self.options.budget, _FAR_LONGER * self.timings[0].wall_seconds)

    def cost(self, settings: Settings) -> float:
        """Estimate the seconds that it takes to screen these settings next."""
        return self.durations.trial(settings, WARM)

    def fresh_cost(self, settings: Settings) -> float:
        return self.durations.trial(settings, None)

    def stress_test_cost(self, candidates: Sequence[Settings]) -> float:
        return sum(self.durations.stress_test(s) for s in set(candidates) if not self.stress_test_of(s))

    def stress_test(self, settings: Settings) -> None:
        """Stress-test these settings, unless they have passed already or the time left is too short.

        The process stays alive for the first round of confirmation.
        """
        if not self.stress_test_of(settings) and self.durations.stress_test(settings) <= GRACE * self.left:
            self.run(settings, STRESS_TEST, process=1)

    def _rules_out(self, failed: Trial, settings: Settings) -> bool:
        if failed.purpose != STRESS_TEST:
            return failures.rules_out(self.context, failed, settings, [trial.requested for trial in self.timings])
        # A timing never trains on the densest images, so only another stress test can outweigh a failed one.
        proven = [trial.requested for trial in self.trials if trial.ok and trial.purpose == STRESS_TEST]
        unproven = settings not in proven and self.durations.stress_test(settings) > self.left
        return failures.rules_out(self.context, failed, settings, proven) or (
            unproven and failures.casts_doubt(failed, settings, self.trials[0].requested)
        )

    def obstacle(self, settings: Settings) -> tuple[Status, str] | None:
        """Return why these settings cannot be an answer, if so: a failure rules them out, or the job would not fit."""
        if settings not in self._obstacles:
            passed = [trial.requested for trial in self.timings]
            failed = (trial for trial in self.trials if not trial.ok and self._rules_out(trial, settings))
            found = next(((trial.status, trial.message) for trial in failed), None)
            misfit = footprint.misfit(self.context, settings, self.options.headroom, self.trials)
            # Until a trial has run, a process's memory is only a guess, so let a trial decide.
            if misfit and not passed and misfit[0] in {"gpu_oom", "host_oom"} and settings.cache != "ram":
                misfit = None
            self._obstacles[settings] = found or misfit
        return self._obstacles[settings]

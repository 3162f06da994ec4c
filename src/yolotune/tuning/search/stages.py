"""Runs one whole search: baseline, screening, the comparisons of single knobs, stress test and confirmation."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from yolotune.domain.errors import YolotuneError
from yolotune.domain.job import Context
from yolotune.domain.options import Options
from yolotune.domain.result import Answer, KnobRow, Verdict
from yolotune.domain.settings import Settings
from yolotune.domain.trial import REMEDIES, STRESS_TEST, Measure, Trial
from yolotune.knobs.costs import rules
from yolotune.tuning.search.answer import summarise
from yolotune.tuning.search.confirm import ENOUGH_ROUNDS, LEAST_GAIN, Comparison, Confirmation
from yolotune.tuning.search.ledger import Ledger, budget_pays, needed_minutes
from yolotune.tuning.search.main_knobs import MainKnobs
from yolotune.tuning.search.screening import Screening
from yolotune.tuning.search.space import Space, baseline_settings
from yolotune.tuning.search.trimming import Trimming

_COMPARING_SHARE = 1 / 3  # of the budget, at most, that screening leaves for the comparisons of single knobs


@dataclass(frozen=True)
class Outcome:
    trials: tuple[Trial, ...]
    baseline: Answer
    config: Answer | None = None
    plan: Answer | None = None
    error: YolotuneError | None = None
    interrupted: bool = False
    knobs: tuple[KnobRow, ...] = ()


class Search:
    def __init__(
        self,
        context: Context,
        options: Options,
        measure: Measure,
        spent: float = 0.0,
        left_alone: tuple[str, ...] = (),
        say: Callable[[str], None] = lambda message: None,
        hint: Settings | None = None,
        share: float | None = None,
        asked: Mapping[str, Sequence[Any]] | None = None,
    ) -> None:
        """Set up a search.

        With `share`, the budget is cut to that share of the job's time once that is measured. `asked` has the user's
        lists, with the values that cannot run here.
        """
        self._hint, self._share = hint, share
        self.ledger, self.say = Ledger(context, options, measure, spent), say
        self.screening = Screening(self.ledger, baseline_settings(context))
        self.config = Space(context, options, stock=True)
        self.plan = self.config if options.stock_only else Space(context, options, False, left_alone)
        self.spaces = [self.config] if options.stock_only else [self.config, self.plan]
        self._main_knobs = MainKnobs(self.screening, self.config, self.plan, asked or {})
        self.judged: dict[Settings, Comparison] = {}

    @property
    def baseline(self) -> Settings:
        return self.screening.baseline

    def time_baseline(self) -> None:
        """Time the baseline. If Ultralytics alters the settings, those that took effect become the baseline."""
        trial = self.ledger.run(self.baseline)
        if trial.status == "altered" and trial.effective:
            changed = trial.effective.differences(self.baseline)
            taken = {name: value for name, value in changed.items() if self.baseline.get(name) is not None}
            self.screening.baseline = self.baseline.but(**taken)
            self.ledger.run(self.baseline)
        elif self.baseline.batch < 1:
            self.screening.baseline = replace(self.baseline, batch=rules.job_batch(self.ledger.context))
        if self._share and self.ledger.timings:
            job, options = self.ledger.context.job, self.ledger.options
            whole = job.training_seconds or self.ledger.timings[0].job_seconds(job.epochs)
            self.ledger.options = replace(options, budget=min(options.budget, self._share * whole))
        seconds = self.ledger.fresh_cost(self.baseline)
        if self.ledger.options.max_pairs >= ENOUGH_ROUNDS and self.ledger.timings and 6 * seconds > self.ledger.left:
            minutes, job_seconds = (
                needed_minutes(seconds),
                summarise(self.ledger, self.baseline, "baseline").job_seconds,
            )
            advice = f" About --budget {minutes}m would." * budget_pays(60 * minutes, job_seconds)
            self.say(f"One trial of this job takes {seconds:.0f} s, so the budget may not cover confirmation.{advice}")

    def _time_a_larger_batch(self, best: Settings) -> None:
        """Time a batch above the effective batch, to report its gain. The space does not allow it as an answer."""
        ledger, doubled = self.ledger, self.plan.move(best, "batch", 2 * best.batch)
        at_top = (
            ledger.options.allow == "settings"
            and best.batch == rules.same_recipe_batches(ledger.context)[-1]
            and not ledger.options.candidates.get("batch")
        )
        fits = doubled.batch <= ledger.context.data.train_images and 1.5 * ledger.cost(doubled) < ledger.left
        if best.kind == "cuda" and at_top and fits and not self.plan.allows(doubled) and not ledger.obstacle(doubled):
            ledger.run(doubled)

    def _may_keep(self, space: Space) -> bool:
        return (
            bool(self.ledger.timed(self.baseline))
            and space.allows(self.baseline)
            and not self.ledger.obstacle(self.baseline)
        )

    def _gain(self, settings: Settings, over: Settings) -> float:
        belief = self.screening.belief()
        return math.exp(belief.log_time(over) - belief.log_time(settings))

    def _finalist(self, space: Space) -> Settings | None:
        """Return the space's stress-tested finalist. That is the baseline if the best gain is too small to confirm."""
        best, ledger = self.screening.advisable(space), self.ledger
        if best and self._may_keep(space) and self._gain(best, self.baseline) < LEAST_GAIN:
            ledger.stress_test(self.baseline)
            if self._may_keep(space):
                return self.baseline
        return self.screening.stress_tested_best(space) if best or ledger.left > 0 else None

    def _answer(self, space: Space, settings: Settings, may_stress_test: bool) -> Answer:
        ledger, comparison = self.ledger, self.judged.get(settings)
        speedups = (comparison.speedup,) if comparison else ledger.speedups(settings, self.baseline)
        verdict: Verdict = comparison.verdict if comparison else "unconfirmed"
        if settings == self.baseline or (verdict == "unconfirmed" and min(speedups or (0,)) <= 1):
            verdict = "keep"
        if verdict in {"keep", "noisy"} and self._may_keep(space) and may_stress_test:
            ledger.stress_test(self.baseline)
        if not self._may_keep(space):
            verdict = verdict if verdict == "faster" else "rescued" if space.allows(self.baseline) else "pinned"
        if verdict in {"keep", "noisy"}:
            answer = replace(summarise(ledger, self.baseline, verdict), speedup=1.0, interval=(1.0, 1.0))
        else:
            answer = replace(summarise(ledger, settings, verdict, comparison), speedup=speedups and speedups[0])
        others = {trial.requested for trial in ledger.timings} - {self.baseline}
        changes = self.screening.changes(space).measured(answer.settings).values()
        return replace(answer, alternatives=sum(map(space.allows, others)), changes=tuple(changes))

    def _config_is_better(self, plan: Answer, config: Answer) -> bool:
        """Return whether the config should replace the plan, because it measured faster on equally good evidence."""
        if config.settings == self.baseline or not self.plan.allows(config.settings):
            return False
        as_sure = config.verdict == "faster" or plan.verdict != "faster"
        return plan.settings == self.baseline or (as_sure and (config.speedup or 0) > (plan.speedup or math.inf))

    def _failure(self, space: Space) -> YolotuneError:
        ledger = self.ledger
        failed = [t for t in ledger.trials if not t.ok and (space.allows(t.requested) or t.requested == self.baseline)]
        against = ledger.obstacle(space.enter(self.baseline))
        failed_tests = [
            trial for trial in ledger.trials if trial.purpose == STRESS_TEST and trial.status not in {"ok", "budget"}
        ]
        if failed_tests and ledger.left < ledger.fresh_cost(self.baseline):
            last, more = failed_tests[-1], math.ceil(2 * ledger.options.budget / 60)
            return YolotuneError(
                f"{last.requested} failed its stress test with {last.status}: {last.message} "
                "The budget ran out before lighter settings had passed one.",
                f"{last.remedy or REMEDIES[last.status]} Or try --budget {more}m.",
            )
        if (failed and failed[-1].status == "budget") or not (failed or against):
            more = max(needed_minutes(ledger.fresh_cost(self.baseline)), math.ceil(3 * ledger.options.budget / 60))
            return YolotuneError("The budget ran out before any usable trial had ended.", f"Try --budget {more}m.")
        if failed:
            last = failed[-1]
            log = f" Its log is {last.log}" if last.log else ""
            cause = (
                f"Nothing stable was found. The last trial ({last.requested}) failed with {last.status}: "
                f"{last.message}{log}"
            )
            return YolotuneError(cause, last.remedy or REMEDIES[last.status])
        assert against
        return YolotuneError(
            f"Nothing fits the full job: {against[1]}.", f"{REMEDIES[against[0]]} Or lower --headroom."
        )

    def _conclude(self, config: Settings | None, plan: Settings | None, interrupted: bool = False) -> Outcome:
        answers: tuple[Answer | None, Answer | None] = (None, None)
        if config and plan:
            stock, launched = (
                self._answer(self.config, config, not interrupted),
                self._answer(self.plan, plan, not interrupted),
            )
            answers = stock, stock if self._config_is_better(launched, stock) else launched
        error = None if all(answers) or interrupted else self._failure(self.plan if config else self.config)
        baseline = summarise(self.ledger, self.baseline, "baseline")
        return Outcome(
            tuple(self.ledger.trials), baseline, *answers, error, interrupted, self._main_knobs.rows(interrupted)
        )

    def _screen(self) -> None:
        """Look for the fastest settings, time the main knobs one by one, and then each of the leaders' changes."""
        trimmings = [Trimming(self.screening, space) for space in reversed(self.spaces)]

        def set_aside() -> float:
            needed = self._main_knobs.cost() + sum(trimming.cost() for trimming in trimmings)
            return min(needed, _COMPARING_SHARE * self.ledger.options.budget)

        self.screening.screen(self.spaces, set_aside)
        leaders = list(map(self.screening.best, self.spaces))
        self._main_knobs.run()
        if leaders != list(map(self.screening.best, self.spaces)):  # combine the values that have won
            self.screening.screen(self.spaces, set_aside)
        for trimming in trimmings:
            trimming.run(self.spaces)
        self._main_knobs.run()  # in case a leader has changed

    def _search(self) -> Outcome:
        ledger, screening = self.ledger, self.screening
        self.time_baseline()
        screening.try_first_guess(self.plan)
        if not all(screening.find_settings_that_run(space, space.enter(self.baseline)) for space in self.spaces):
            return self._conclude(screening.best(self.config), None)
        if self._hint:
            screening.try_hint(self.plan, self._hint)
        self._screen()
        while True:
            plan = self._finalist(self.plan)
            config = self._finalist(self.config)
            if not (config and plan):
                return self._conclude(config, plan)
            if self.plan.allows(config) and self._gain(plan, config) < LEAST_GAIN:
                plan = config
            finalists = [s for s in dict.fromkeys((plan, config)) if s != self.baseline and s not in self.judged]
            if screening.can_confirm:
                confirmation = Confirmation(ledger, self.baseline, {s: self._gain(s, self.baseline) for s in finalists})
                self.judged |= confirmation.run(screening.belief().noise, ledger.stress_test_cost([self.baseline]))
            if not (ledger.obstacle(plan) or ledger.obstacle(config)):  # one may have failed while being confirmed
                outcome = self._conclude(config, plan)  # before the next trial, which must not change it
                if not any(ledger.obstacle(answer.settings) for answer in (outcome.config, outcome.plan) if answer):
                    self._time_a_larger_batch(plan)
                    return replace(outcome, trials=tuple(ledger.trials), knobs=self._main_knobs.rows())

    def run(self) -> Outcome:
        try:
            return self._search()
        except KeyboardInterrupt:
            config, plan = map(self.screening.advisable, (self.config, self.plan))
            return self._conclude(config, plan, interrupted=True)

"""One whole search: baseline, screening, soak, confirmation."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from yolotune.domain.errors import YolotuneError
from yolotune.domain.job import Context
from yolotune.domain.options import Options
from yolotune.domain.result import Answer, Verdict
from yolotune.domain.settings import CORE, Settings
from yolotune.domain.trial import REMEDIES, Measure, Trial
from yolotune.search import trainer
from yolotune.search.answer import summarise
from yolotune.search.climb import Climb
from yolotune.search.confirm import LEAST_GAIN, Comparison, confirm
from yolotune.search.ledger import Ledger
from yolotune.search.space import Space, baseline_settings


@dataclass(frozen=True)
class Outcome:
    trials: tuple[Trial, ...]
    baseline: Answer
    config: Answer | None = None
    plan: Answer | None = None
    error: YolotuneError | None = None
    interrupted: bool = False


def needed_budget(ledger: Ledger, baseline: Settings) -> int:
    """Minutes for a few screening trials, two soaks and three pairs, all of which tend to outlast the baseline's."""
    return math.ceil(15 * ledger.cost(baseline) / 60)


class Search:
    def __init__(
        self,
        context: Context,
        options: Options,
        measure: Measure,
        spent: float = 0.0,
        unsupported: tuple[str, ...] = (),
        say: Callable[[str], None] = lambda message: None,
    ) -> None:
        self.ledger, self.say = Ledger(context, options, measure, spent), say
        self.climb = Climb(self.ledger, baseline_settings(context))
        self.config = Space(context, options, stock=True)
        self.plan = self.config if options.stock_only else Space(context, options, False, unsupported)
        self.spaces = [self.config] if options.stock_only else [self.config, self.plan]
        self.judged: dict[Settings, Comparison] = {}

    @property
    def baseline(self) -> Settings:
        return self.climb.baseline

    def _time_baseline(self) -> None:
        """The baseline is whatever Ultralytics makes of the job, so an alteration corrects it."""
        trial = self.ledger.run(self.baseline)
        if trial.status == "altered" and trial.effective:
            taken = {name: getattr(trial.effective, name) for name in (*CORE, "compile")}
            self.climb.baseline = replace(self.baseline, **taken)
            self.ledger.run(self.baseline)
        elif self.baseline.batch < 1:
            self.climb.baseline = replace(self.baseline, batch=trainer.job_batch(self.ledger.context))
        options, needed = self.ledger.options, needed_budget(self.ledger, self.baseline)
        if options.max_pairs >= 3 and 10 * self.ledger.cost(self.baseline) > self.ledger.left:
            self.say(
                f"One burst of this job takes {self.ledger.cost(self.baseline):.0f} s, so the budget may not cover "
                f"confirmation. About --budget {needed}m would."
            )

    def _try_large_batch(self, best: Settings) -> None:
        """Show what a batch above the effective one would gain. The space does not allow it as an answer."""
        ledger, doubled = self.ledger, replace(best, batch=2 * best.batch, val_batch=None)
        at_top = best.batch == trainer.same_recipe_batches(ledger.context)[-1] and not ledger.options.candidates.get(
            "batch"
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
        belief = self.climb.belief()
        return math.exp(belief.log_time(over) - belief.log_time(settings))

    def _finalist(self, space: Space) -> Settings | None:
        """A gain too small to confirm is not worth a soak either."""
        best, ledger = self.climb.best(space), self.ledger
        if best and self._may_keep(space) and self._gain(best, self.baseline) < LEAST_GAIN:
            self._soak_baseline()
            if self._may_keep(space):
                return self.baseline
        return self.climb.soaked_best(space) if best or ledger.left > 0 else None

    def _soak_baseline(self) -> None:
        if not self.ledger.soak_of(self.baseline) and self.ledger.cost(self.baseline) < self.ledger.left:
            self.ledger.run(self.baseline, "soak")

    def _answer(self, space: Space, settings: Settings, may_soak: bool) -> Answer:
        ledger, comparison = self.ledger, self.judged.get(settings)
        verdict: Verdict = "keep" if settings == self.baseline else comparison.verdict if comparison else "unconfirmed"
        if verdict in {"keep", "noisy"} and self._may_keep(space) and may_soak:
            self._soak_baseline()
        if not self._may_keep(space):
            verdict = verdict if verdict == "faster" else "rescued" if space.allows(self.baseline) else "pinned"
        elif verdict in {"keep", "noisy"}:
            return replace(summarise(ledger, self.baseline, verdict), speedup=1.0, interval=(1.0, 1.0))
        answer = summarise(ledger, settings, verdict, comparison)
        before = summarise(ledger, self.baseline, "baseline").epoch_seconds
        if not comparison and before and answer.epoch_seconds:
            answer = replace(answer, speedup=before / answer.epoch_seconds)
        return answer

    def _failure(self, space: Space) -> YolotuneError:
        ledger = self.ledger
        failed = [t for t in ledger.trials if not t.ok and (space.allows(t.requested) or t.requested == self.baseline)]
        against = ledger.obstacle(space.enter(self.baseline))
        if (failed and failed[-1].status == "budget") or not (failed or against):
            more = max(needed_budget(ledger, self.baseline), math.ceil(3 * ledger.options.budget / 60))
            return YolotuneError("The budget ran out before any usable burst had ended.", f"Try --budget {more}m.")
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
            gave_way = launched.settings == self.baseline and self.plan.allows(stock.settings)
            answers = stock, stock if gave_way and stock.settings != self.baseline else launched
        error = None if all(answers) or interrupted else self._failure(self.plan if config else self.config)
        baseline = summarise(self.ledger, self.baseline, "baseline")
        return Outcome(tuple(self.ledger.trials), baseline, *answers, error, interrupted)

    def _search(self) -> Outcome:
        ledger, climb = self.ledger, self.climb
        self._time_baseline()
        climb.leap(self.plan)
        if not all(climb.find_footing(space, space.enter(self.baseline)) for space in self.spaces):
            return self._conclude(climb.best(self.config), None)
        climb.screen(self.spaces)
        while True:
            plan, config = self._finalist(self.plan), self._finalist(self.config)
            if not (config and plan):
                return self._conclude(config, plan)
            if self.plan.allows(config) and self._gain(plan, config) < LEAST_GAIN:
                plan = config
            finalists = [s for s in dict.fromkeys((plan, config)) if s != self.baseline and s not in self.judged]
            if ledger.timed(self.baseline) and not any(
                t.requested == self.baseline and not t.ok for t in ledger.trials
            ):
                self.judged |= confirm(ledger, self.baseline, finalists, ledger.soak_cost([self.baseline]))
            if not (ledger.obstacle(plan) or ledger.obstacle(config)):  # one may have failed while being confirmed
                outcome = self._conclude(config, plan)  # first, so that the next trial cannot unsettle it
                self._try_large_batch(plan)
                return replace(outcome, trials=tuple(ledger.trials))

    def run(self) -> Outcome:
        try:
            return self._search()
        except KeyboardInterrupt:
            return self._conclude(self.climb.best(self.config), self.climb.best(self.plan), interrupted=True)

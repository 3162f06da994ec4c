"""Checks each acceleration by itself, on the job's own model and images, and leaves the trainer as it found it."""

import copy
import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from yolotune.domain.trial import Check
from yolotune.training import compare
from yolotune.training.accelerations import Accelerator
from yolotune.training.compat import datasets, models, state

_IMAGES = 2  # in each step: enough for BatchNorm, and little enough for any memory that holds the job


def described(error: Exception) -> str:
    return f"it raised {type(error).__name__}: {(str(error).strip().splitlines() or [''])[0][:200]}"


class _Rehearsal:
    def __init__(self, trainer: Any) -> None:
        self._trainer, self._start = trainer, state.Snapshot(trainer, everything=True)
        self._preprocess = functools.partial(models.own_preprocess, trainer)
        self._raw = datasets.sample_batches(trainer.train_loader, compare.STEPS, _IMAGES)
        self.batches = [self._prepared(self._preprocess, raw) for raw in self._raw]

    def _prepared(self, preprocess: Any, raw: Any) -> Any:
        self._start.restore_random_state()
        return preprocess(copy.deepcopy(raw))

    def _step(self, number: int, accelerator: Accelerator, recorder: compare.Recorder) -> None:
        trainer, batch = self._trainer, dict(self.batches[number])
        if accelerator.wraps("preprocess_batch"):
            batch = self._prepared(functools.partial(accelerator.preprocess_batch, self._preprocess), self._raw[number])
        for group in trainer.optimizer.param_groups:  # rising, as in warm-up
            group["lr"] = group.get("initial_lr", group["lr"]) * (number + 1) / compare.STEPS
        self._start.restore_random_state()
        recorder.begin_step()
        recorder.saw_batch(batch)
        with models.autocast(trainer):
            losses = models.loss_of(trainer, batch, functools.partial(accelerator.forward, models.network(trainer)))[0]
        recorder.saw_loss(losses)
        models.backward(trainer, losses)
        with recorder.ending_step():
            accelerator.optimizer_step(functools.partial(models.stock_optimizer_step, trainer))

    def run(self, kind: type[Accelerator], recorder: compare.Recorder) -> compare.Recorder:
        accelerator = kind(self._trainer)
        try:
            accelerator.install()
            for number in range(compare.STEPS):
                self._step(number, accelerator, recorder)
        finally:
            accelerator.undo()
            self._start.restore()
        return recorder


def _summed_up(name: str, checks: Sequence[Check]) -> Check:
    """The check that is nearest to its tolerance, or furthest past it."""
    worst = max(checks, key=compare.severity)
    failed = ", ".join(check.name for check in checks if not check.passed)
    reason = f"its {failed} differ from plain Ultralytics'. {worst.reason}".strip() if failed else ""
    return replace(worst, name=name, reason=reason or (f"Largest in {worst.name}." if worst.deviation else ""))


def rehearse(trainer: Any, kinds: Mapping[str, type[Accelerator]]) -> list[Check]:
    with state.untouched(trainer):
        try:
            rehearsal = _Rehearsal(trainer)
            plain = rehearsal.run(Accelerator, compare.Recorder(trainer))
            roundings = {name: kind(trainer).rounding(rehearsal.batches[0]["img"]) for name, kind in kinds.items()}
            controls = {
                rounding: rehearsal.run(Accelerator, compare.Recorder(trainer, plain, rounding))
                for rounding in set(roundings.values())
            }
        except Exception as error:
            reason = f"it cannot be checked, because in plain steps of this job {described(error)}"
            return [Check(name, "unavailable", reason=reason) for name in kinds]
        checks = []
        for name, kind in kinds.items():
            try:
                accelerated = rehearsal.run(kind, compare.Recorder(trainer, plain))
                checks.append(_summed_up(name, compare.judge(accelerated, controls[roundings[name]])))
            except Exception as error:
                checks.append(Check(name, "differs", reason=described(error)))
        return checks

"""Checks each acceleration by itself, on the job's own model and images, and leaves the trainer as it found it."""

import contextlib
import copy
import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from yolotune.domain.trial import Check
from yolotune.knobs.declaration import BF16, CHECKED_STEPS, FP16, FP32
from yolotune.training import compare, workspace
from yolotune.training.accelerations import Accelerator, Unavailable, accelerated, chain, described
from yolotune.training.compat import models, samples, state
from yolotune.training.graphs import CaptureFailed, NotRecordable

_SUMMED = 32  # rounding steps of fp32 by which a loss may differ when it is summed in another order
_IMAGES = 2  # in each step: enough for BatchNorm, and little enough for any memory that holds the job


def failed(name: str, error: Exception) -> Check:
    harmless = isinstance(error, Unavailable | NotRecordable)
    return Check(name, "unavailable" if harmless else "differs", reason=described(error))


class _Rehearsal:
    def __init__(self, trainer: Any) -> None:
        self._trainer, self._start = trainer, state.Snapshot(trainer, everything=True)
        self._preprocess = functools.partial(models.own_preprocess, trainer)
        self._raw = samples.batches(trainer.train_loader, CHECKED_STEPS, _IMAGES)
        self.batches = [self._prepared(self._preprocess, raw) for raw in self._raw]

    def _prepared(self, preprocess: Any, raw: Any) -> Any:
        self._start.restore_random_state()
        return preprocess(copy.deepcopy(raw))

    def _step(self, number: int, accelerators: Sequence[Accelerator], recorder: compare.Recorder) -> None:
        trainer, batch, network = self._trainer, dict(self.batches[number]), models.network(self._trainer)
        if any(accelerator.wraps("preprocess_batch") for accelerator in accelerators):
            batch = self._prepared(chain(accelerators, "preprocess_batch", self._preprocess), self._raw[number])
        for group in trainer.optimizer.param_groups:  # rising, as in warm-up
            group["lr"] = group.get("initial_lr", group["lr"]) * (number + 1) / CHECKED_STEPS
        self._start.restore_random_state()
        recorder.begin_step()
        recorder.saw_batch(batch)
        forward = functools.partial(accelerated, trainer, accelerators, network, network.loss)
        with models.autocast(trainer):
            losses = models.loss_of(trainer, batch, forward, chain(accelerators, "loss", network.loss))[0]
        models.backward(trainer, recorder.saw_loss(losses))
        with recorder.ending_step():
            chain(accelerators, "optimizer_step", functools.partial(models.stock_optimizer_step, trainer))()

    def run(self, kinds: Sequence[type[Accelerator]], recorder: compare.Recorder) -> compare.Recorder:
        accelerators, shared = [kind(self._trainer) for kind in kinds], workspace.of(self._trainer)
        spent, shared.rehearsing = shared.recording_seconds, True
        with contextlib.ExitStack() as after:
            after.callback(self._start.restore)
            after.callback(vars(shared).update, rehearsing=False, recording_seconds=spent)
            state.scale_gently(self._trainer)
            for accelerator in accelerators:
                after.callback(accelerator.undo)
                accelerator.install()
            for number in range(CHECKED_STEPS):
                self._step(number, accelerators, recorder)
        return recorder


def _summed_up(name: str, checks: Sequence[Check]) -> Check:
    """The check that is nearest to its tolerance, or furthest past it."""
    worst = max(checks, key=compare.severity)
    wrong = ", ".join(check.name for check in checks if not check.passed)
    reason = f"its {wrong} differ from plain Ultralytics'. {worst.reason}".strip() if wrong else ""
    return replace(worst, name=name, reason=reason or (f"Largest in {worst.name}." if worst.deviation else ""))


def _loss_rounding(trainer: Any) -> float:
    return (BF16 if trainer.args.amp == "bf16" else FP16) if trainer.amp else _SUMMED * FP32


def checked(trainer: Any, accelerators: Mapping[str, Accelerator]) -> list[Check]:
    checks = {}
    for name, accelerator in accelerators.items():
        try:
            with state.draws_undone(), torch.no_grad():
                checks[name] = (own := accelerator.own_check()) and replace(own, name=name)
        except Exception as error:
            checks[name] = failed(name, error)
    if by_steps := {name: type(accelerators[name]) for name, check in checks.items() if not check}:
        checks |= {check.name: check for check in rehearse(trainer, by_steps)}
    return [check for check in checks.values() if check]


def rehearse(trainer: Any, kinds: Mapping[str, type[Accelerator]]) -> list[Check]:
    with state.untouched(trainer):
        try:
            rehearsal = _Rehearsal(trainer)
            plain = rehearsal.run([], compare.Recorder(trainer))
        except Exception as error:
            reason = f"it cannot be checked, because in plain steps of this job {described(error)}"
            return [Check(name, "unavailable", reason=reason) for name in kinds]

        @functools.cache
        def control(rounding: float, late: bool = False) -> compare.Recorder:
            return rehearsal.run([], compare.Recorder(trainer, plain, rounding, late))

        checks: dict[str, Check] = {}
        for name, kind in sorted(kinds.items(), key=lambda each: each[1].records):
            partners = [
                kinds[n] for n, check in checks.items() if check.passed and kind.records and kinds[n].recordable
            ]
            try:
                ours = rehearsal.run([kind, *partners], compare.Recorder(trainer, plain))
                if kind.same_forward and ours.has_same_forward():
                    against = control(_loss_rounding(trainer), late=True)
                else:
                    against = control(kind(trainer).rounding(rehearsal.batches[0]["img"]))
                checks[name] = _summed_up(name, compare.judge(ours, against))
            except Exception as error:
                if lost_capture := CaptureFailed.behind(error):
                    raise lost_capture from None
                checks[name] = failed(name, error)
        return [checks[name] for name in kinds]

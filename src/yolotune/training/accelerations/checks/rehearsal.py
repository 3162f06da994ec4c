"""Checks each acceleration before the run, and leaves the trainer and the user's objects as it found them."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.utils._pytree import tree_flatten

from yolotune.domain.out_of_memory import is_out_of_memory
from yolotune.domain.trial import Check
from yolotune.knobs.declaration import CHECKED_STEPS
from yolotune.training.accelerations import Accelerator, Unavailable, described
from yolotune.training.accelerations.checks import compare
from yolotune.training.accelerations.checks.audit import Differs, severity
from yolotune.training.accelerations.state import snapshot
from yolotune.training.accelerations.state.pool import NotRecordable
from yolotune.training.compat import models, optimizers, state
from yolotune.training.trainer import chain
from yolotune.training.usercode.dependencies import Dependencies
from yolotune.training.usercode.layers import LayerCode

_IMAGES = 2  # in each step: enough for BatchNorm, and few enough to fit wherever the job fits


def failed(name: str, error: Exception) -> Check:
    """Return the `Check` that reports this error."""
    if isinstance(error, Differs):
        return replace(error.check, name=name)
    harmless = isinstance(error, Unavailable | NotRecordable) or is_out_of_memory(error)
    return Check(name, "unavailable" if harmless else "differs", reason=described(error))


def _made_up_images(trainer: Any, seed: int) -> Any:
    """Return random images with blotches of several sizes."""
    generator, side = torch.Generator().manual_seed(seed), trainer.args.imgsz
    shape = _IMAGES, getattr(models.network(trainer), "yaml", {}).get("channels", 3)
    layers = (torch.rand(*shape, count, count, generator=generator) for count in (4, 16, side))
    return torch.stack([torch.nn.functional.interpolate(each, size=side) for each in layers]).mean(0).to(trainer.device)


def _made_up_loss(outputs: Any) -> Any:
    tensors = (each for each in tree_flatten(outputs)[0] if torch.is_tensor(each) and each.requires_grad)
    return torch.stack([(each.float() - 1).square().mean() for each in tensors])


class _Rehearsal:
    """Runs training steps on made-up images with a made-up loss, so that the user's dataset and loss never run."""

    def __init__(self, trainer: Any, beneath: Sequence[type[Accelerator]]) -> None:
        self._beneath = beneath
        self._trainer, self._start = trainer, snapshot.Snapshot(trainer, everything=True)
        network = models.network(trainer)
        self._layers = LayerCode(network, lambda: list(network.modules())).state(trainer.device)
        if self._layers.unwatchable:
            raise Unavailable(self._layers.unwatchable)
        self._may_step = not Dependencies(lambda: optimizers.code_of_a_step(trainer)).users_code()
        self._may_step &= not optimizers.is_watched(trainer.optimizer)
        self.images = [_made_up_images(trainer, seed) for seed in range(CHECKED_STEPS)]

    def _optimizer_step(self) -> None:
        if self._may_step:
            models.stock_optimizer_step(self._trainer)
        self._trainer.model.zero_grad()

    def _step(self, number: int, accelerators: Sequence[Accelerator], recorder: compare.StepTrace) -> None:
        trainer = self._trainer
        for group in trainer.optimizer.param_groups:  # rising, as in warm-up
            group["lr"] = group.get("initial_lr", group["lr"]) * (number + 1) / CHECKED_STEPS
        self._start.restore_random_state()
        self._layers.restore()
        recorder.begin_step()
        with models.autocast(trainer):
            losses = _made_up_loss(
                chain(accelerators, "forward", trainer, models.network(trainer))(self.images[number])
            )
        recorder.saw("losses", [losses])
        models.backward(trainer, losses)
        with recorder.ending_step():
            chain(accelerators, "optimizer_step", trainer, self._optimizer_step)()

    def run(self, kinds: Sequence[type[Accelerator]], recorder: compare.StepTrace) -> compare.StepTrace:
        accelerators = [kind(self._trainer) for kind in (*kinds, *self._beneath)]
        with contextlib.ExitStack() as after:
            after.callback(self._layers.restore)
            after.callback(self._start.restore)
            state.lower_loss_scale(self._trainer)
            for accelerator in accelerators:
                after.callback(accelerator.undo)
                accelerator.install()
            for number in range(CHECKED_STEPS):
                self._step(number, accelerators, recorder)
        return recorder


def _summed_up(name: str, checks: Sequence[Check]) -> Check:
    """Combine the checks into one, based on the check that is nearest to its tolerance or furthest past it."""
    worst = max(checks, key=severity)
    wrong = ", ".join(check.name for check in checks if not check.passed)
    reason = f"its {wrong} differ from plain Ultralytics'. {worst.reason}".strip() if wrong else ""
    return replace(worst, name=name, reason=reason or (f"Largest in {worst.name}." if worst.deviation else ""))


def checked(trainer: Any, accelerators: Mapping[str, Accelerator]) -> dict[str, Check]:
    """Check the accelerators, and return the results by name. One that only audits real steps has no entry."""
    checks = {}
    for name, accelerator in accelerators.items():
        try:
            with state.draws_undone(), torch.no_grad():
                if own := accelerator.own_check():
                    checks[name] = replace(own, name=name)
        except Exception as error:
            checks[name] = failed(name, error)
    rehearsed = {name: type(each) for name, each in accelerators.items() if each.rehearsed and name not in checks}
    beneath = [type(each) for each in accelerators.values() if each.speeds_up_rehearsals]
    return checks | (_rehearse(trainer, rehearsed, beneath) if rehearsed else {})


def _rehearse(
    trainer: Any, kinds: Mapping[str, type[Accelerator]], beneath: Sequence[type[Accelerator]]
) -> dict[str, Check]:
    with snapshot.restored_afterwards(trainer):
        try:
            rehearsal = _Rehearsal(trainer, beneath)
            plain = rehearsal.run([], compare.StepTrace(trainer))
        except Exception as error:
            reason = f"it cannot be checked without a trace: {described(error)}"
            return {name: Check(name, "unavailable", reason=reason) for name in kinds}

        @functools.cache
        def control(rounding: float) -> compare.StepTrace:
            return rehearsal.run([], compare.StepTrace(trainer, plain, rounding))

        checks = {}
        for name, kind in kinds.items():
            try:
                ours = rehearsal.run([kind], compare.StepTrace(trainer, plain))
                against = control(kind(trainer).rounding(rehearsal.images[0]))
                checks[name] = _summed_up(name, compare.judge(ours, against))
            except Exception as error:
                checks[name] = failed(name, error)
        return checks

"""Trains a few real batches from the same seed and weights: plainly, again as a control, and under the settings."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from yolotune import knobs
from yolotune.domain.protocol import TrialSpec
from yolotune.domain.settings import Settings
from yolotune.domain.trial import Check
from yolotune.knobs.declaration import CHECKED_STEPS, FP32
from yolotune.training.accelerations.checks import compare
from yolotune.training.apply import Applied
from yolotune.training.compat import datasets, loaders, state
from yolotune.training.trainer import Plain, load_class
from yolotune.training.trial.feed import Feed
from yolotune.training.trial.short_run import Finished, ShortRun, train_briefly

_VAL_BATCHES = 2


class _Recorded(ShortRun):
    """Records `CHECKED_STEPS` optimizer steps, of two batches each if the job accumulates, and then a validation."""

    def __init__(
        self, spec: TrialSpec, beat: Callable[[], None], plain: compare.StepTrace | None = None, rounding: float = 0.0
    ) -> None:
        super().__init__(spec)
        self._beat, self._plain, self._rounding, self._step_now = beat, plain, rounding, False
        self.seen_images: list[Any] = []
        self.images_to_train_on: list[Any] = []
        """Images that replace this run's own, so that small pixel differences cannot hide a fault in the step."""

    def build_dataset(self, trainer: Any, plain: Plain, path: Any, mode: str, batch: int | None) -> Any:
        dataset = plain(path, mode, batch)
        length = 2 * CHECKED_STEPS * trainer.batch_size if mode == "train" else 0
        return datasets.repeated_to_length(dataset, length, trainer.batch_size, self.spec.job.own_dataset)

    def get_dataloader(self, trainer: Any, plain: Plain, path: Any, batch: int, rank: int, mode: str) -> Any:
        def steps(feed: Feed) -> Iterator[Any]:
            self.trainer, self.recorder = trainer, compare.StepTrace(trainer, self._plain, self._rounding)
            state.lower_loss_scale(trainer)
            count = 2 if trainer.args.nbs >= 2 * trainer.batch_size else 1
            for _ in range(CHECKED_STEPS):
                self.recorder.begin_step()
                for index in range(count):
                    self._step_now = index == count - 1
                    yield feed.next_batch()
                    self.recorder.saw("losses", [trainer.loss])
                    self._beat()

        loader = super().get_dataloader(trainer, plain, path, batch, rank, mode)
        return Feed(loader, steps if mode == "train" else lambda feed: itertools.islice(feed.loader, _VAL_BATCHES))

    def steps_now(self) -> bool:
        return self._step_now

    def preprocess_batch(self, trainer: Any, plain: Plain, batch: Any) -> Any:
        batch = super().preprocess_batch(trainer, plain, batch)
        if hasattr(self, "recorder"):
            self.images = batch["img"]
            self.seen_images.append(self.images.to("cpu", copy=True))
            if self.images_to_train_on:
                batch["img"] = self.images_to_train_on[len(self.seen_images) - 1].to(self.images)
            self.recorder.saw_batch(batch)
        return batch

    def optimizer_step(self, trainer: Any, plain: Plain) -> Any:
        with self.recorder.ending_step():
            return plain()

    def validate(self, trainer: Any, plain: Plain) -> Any:
        self.recorder.align(trainer.ema.ema)
        metrics = plain()[0]
        self.recorder.saw("metrics", [torch.tensor([float(metrics[key]) for key in sorted(metrics)])])
        for loader in loaders.of(trainer):
            loaders.close(loader)
        raise Finished


def _without_our_changes(settings: Settings) -> Settings:
    """Return the settings for the plain side. Those that change batches or arithmetic by design stay on both sides."""
    switches = {each.setting[0] for each in knobs.accelerations(settings) if each.setting}
    return settings.but(**{k.name: k.default for k in knobs.KNOBS if k.only_rounds or k.name in switches})


def _rounding(settings: Settings, plain: _Recorded) -> float:
    changed = settings.differences(_without_our_changes(settings))
    accelerators = [load_class(each.code)(plain.trainer) for each in knobs.accelerations(settings)]
    of_accelerations = (each.rounding(plain.images) for each in accelerators if not each.unavailable())
    of_knobs = (knob.rounding(settings) for knob in knobs.KNOBS if knob.rounding and knob.name in changed)
    return max([FP32, *of_accelerations, *of_knobs])


def verify(spec: TrialSpec, folder: Path, beat: Callable[[], None]) -> list[Check]:
    settings, cores = spec.request.settings, spec.cores[0] if spec.cores else ()

    def train(settings: Settings, piece: _Recorded) -> Applied:
        applied = Applied(settings, cores=cores, check=True)
        train_briefly(replace(spec, request=replace(spec.request, settings=settings)), folder, applied, piece, val=True)
        return applied

    train(_without_our_changes(settings), plain := _Recorded(spec, beat))
    control = _Recorded(spec, beat, plain.recorder, _rounding(settings, plain))
    train(_without_our_changes(settings), control)
    ours = _Recorded(spec, beat, plain.recorder)
    if any(load_class(each.code).changes_pixels for each in knobs.accelerations(settings)):
        ours.images_to_train_on = plain.seen_images
    applied = train(settings, ours)
    checks = compare.judge(ours.recorder, control.recorder)
    if ours.images_to_train_on:
        checks.insert(0, compare.pixels(*([255 * each for each in side.seen_images] for side in (ours, plain))))
    for use in applied.guard.usage():
        checks.append(use.check or Check(use.name, "unavailable", reason="it left each step to plain Ultralytics."))
    return checks

"""Predicts the job's time for untried settings. Throughput is about the lower of the loader's and the device's."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from yolotune.domain.job import Context
from yolotune.domain.settings import Settings
from yolotune.domain.trial import Costs, Trial
from yolotune.search import knobs, trainer

COMPILE_SECONDS = {"cpu": 250.0, "mps": 250.0, "cuda": 120.0}
_VAL_SHARE = 0.4  # a validation image's cost on the device, against a training image's


def load_seconds(context: Context, settings: Settings) -> float:
    """An estimate of reading and decoding one image."""
    data = context.data
    share = context.staged_share if settings.staged else 1
    if settings.cache == "ram":
        return 0.0
    if settings.cache == "disk":
        slow_read = data.read_seconds / data.mean_file_bytes if context.storage.slow and not settings.staged else 0
        return data.channels * share * data.mean_pixels * (1 / 2e9 + slow_read)
    return min(1, 2 * share) * data.decode_seconds + (0 if settings.staged else data.read_seconds)


def one_off_seconds(context: Context, settings: Settings) -> float:
    """An estimate of staging, building a cache and compiling."""
    data, cpu, uncached = context.data, context.machine.cpu, settings.but(cache="none")
    plain, staged = load_seconds(context, uncached.but(staged=False)), load_seconds(context, uncached)
    cache = {"none": 0, "ram": 1, "disk": 1.5}[settings.cache] * staged / min(cpu.usable, cpu.stock_threads)
    return (
        data.images * (cache + settings.staged * 1.2 * plain / cpu.usable)
        + settings.compile * COMPILE_SECONDS[settings.kind]
    )


def _uncrowded(context: Context, trial: Trial, costs: Costs) -> Costs:
    """The loader is timed by the clock, which also runs while a worker waits for a core that compute threads hold."""
    settings = trial.requested
    if settings.kind != "cpu" or not settings.workers or context.storage.slow:
        return costs
    computing = trainer.threads_of(context, settings) * (1 - (trial.wait_share or 0))
    crowding = max(1.0, settings.ranks * (computing + 1) / context.machine.cpu.usable)
    return replace(costs, load=costs.load / crowding, augment=costs.augment / crowding)


class Rates:
    """Scales one trial's costs to other settings, by the knobs' guesses and by the loader costs seen so far."""

    def __init__(self, context: Context, settings: Settings, costs: Costs, trials: Sequence[Trial] = ()) -> None:
        self._context = context
        self._work = costs.device * knobs.device_speed(context, settings)
        self._speed = functools.cache(functools.partial(knobs.device_speed, context))
        in_trainer = 0 if settings.workers else costs.loader
        lanes = trainer.threads_of(context, settings) * settings.ranks
        # Compute threads idle in gaps too short to be of use to a worker.
        busy = 1.0 if settings.kind == "cpu" else (costs.trainer_cpu - in_trainer) / (costs.device * lanes)
        self._busy = min(1.0, max(0.0, busy))
        seen = defaultdict(list)
        for trial in trials:
            if trial.costs:
                seen[self._source(trial.requested)].append(_uncrowded(context, trial, trial.costs))
        self._loader = {source: fmean(c.loader for c in values) for source, values in seen.items()}
        # The same mean as the tried source has, or one lucky trial would flatter every source not yet tried.
        self._augment = fmean(c.augment for c in seen.get(self._source(settings), [costs]))
        if context.job.task == "classify":  # its decoding cannot be timed apart
            self._augment = max(0.2 * self._augment, self._augment - load_seconds(context, settings))

    def _source(self, settings: Settings) -> tuple[str, bool, bool]:
        return settings.cache, settings.staged, self._context.resident(settings.rank_batch)

    def device(self, settings: Settings) -> float:
        return self._work / self._speed(settings.but(workers=0))

    def loader(self, settings: Settings) -> float:
        """Seconds for one image in one loader process."""
        source = self._source(settings)
        return self._loader.get(source, self._augment + (0 if source[2] else load_seconds(self._context, settings)))

    def per_image(self, settings: Settings, margin: float = 1.0) -> float:
        context, device, loader = self._context, self.device(settings), margin * self.loader(settings)
        cores = context.machine.cpu.usable
        if not settings.workers:
            return device + loader / min(cores, settings.ranks)
        trainer_cpu = self._busy * device * min(cores, trainer.threads_of(context, settings) * settings.ranks)
        waiting = 0 if settings.staged or settings.cache == "ram" else min(0.9 * loader, context.data.read_seconds)
        # A worker that takes a core from a team of compute threads holds up the whole team.
        team = trainer.threads_of(context, settings) if trainer_cpu > 0.8 * cores * device else 1
        return max(
            device, loader / (settings.workers * settings.ranks), (team * (loader - waiting) + trainer_cpu) / cores
        )

    def validation(self, settings: Settings) -> float:
        context, workers = self._context, trainer.val_workers(self._context, settings)
        device = _VAL_SHARE * self.device(settings) * (1.03 if settings.val_batch and settings.kind == "cuda" else 1)
        loader = load_seconds(context, settings) / min(context.machine.cpu.usable, max(1, workers) * settings.ranks)
        return (
            bool(context.job.arg("val"))
            * context.data.val_images
            * float(max(device, loader) if workers else device + loader)
        )

    def epoch_seconds(self, settings: Settings, margin: float = 1.0) -> float:
        return self._context.data.train_images * self.per_image(settings, margin) + self.validation(settings)

    def job_seconds(self, settings: Settings, margin: float = 1.0) -> float:
        """`margin` makes the loader that much slower, to choose workers with some to spare."""
        context = self._context
        return 3 + one_off_seconds(context, settings) + context.job.epochs * self.epoch_seconds(settings, margin)

    def loader_limited(self, settings: Settings) -> bool:
        return settings.workers > 0 and self.loader(settings) / (settings.workers * settings.ranks) > self.device(
            settings
        )

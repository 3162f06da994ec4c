"""A burst: steady training, validation and the checkpoint, timed inside the real trainer."""

import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from yolotune.domain.job import buffer_length
from yolotune.domain.protocol import BurstReport, BurstSpec
from yolotune.domain.trial import STRESS_TEST
from yolotune.training import device
from yolotune.training.apply import Applied
from yolotune.training.compat import datasets, loaders
from yolotune.training.feed import Feed, TimedDataset
from yolotune.training.observe import StepClock
from yolotune.training.piece import Finished, Piece, train_piece
from yolotune.training.ranks import Group
from yolotune.training.stopwatch import Stopwatch
from yolotune.training.trainer import Plain

# Long enough that a burst never wraps around, and short enough to cost nothing.
_LONGEST_EPOCH = 20_000


class BatchHalved(Exception):
    pass


def _peak_ram(workers: list[int]) -> int:
    """Our peak, plus what each worker holds alone. Summing RSS would count the shared pages again and again."""
    if sys.platform == "win32":
        own = psutil.Process().memory_info().peak_wset
    else:
        import resource

        own = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    try:
        return int(own + sum(psutil.Process(pid).memory_full_info().uss for pid in workers))
    except psutil.Error:
        return int(own)


class Burst(Piece):
    report: BurstReport

    def __init__(self, spec: BurstSpec, applied: Applied, beat: Callable[[], None]) -> None:
        super().__init__(spec)
        self._applied, self._beat, self._started = applied, beat, time.perf_counter()
        self.stress_test, self.clock = spec.request.purpose == STRESS_TEST, StepClock()
        self._watch: Stopwatch | None = None
        self._cache_per_image = self._cache_seconds = self._startup = 0.0
        self._val_overhead = self._validated_at = self._gap = 0.0

    @property
    def watch(self) -> Stopwatch:
        assert self._watch
        return self._watch

    def steps_now(self) -> bool:
        return bool(self._watch and self._watch.step_now)

    def build_dataset(self, trainer: Any, plain: Plain, path: Any, mode: str, batch: int | None) -> Any:
        self._beat()
        dataset, caching = datasets.build_cached(partial(plain, path, mode, batch))
        self._cache_seconds += caching
        batch = batch or self.spec.request.settings.rank_batch
        images = self.spec.train_images if mode == "train" else self.spec.val_images
        if mode == "train":
            self._cache_per_image = caching / len(dataset)
            if hasattr(dataset, "buffer") and datasets.cache_in_effect(dataset) != "ram":
                datasets.forget_images(dataset)
                if images <= buffer_length(images, batch):  # as from the real job's second epoch on
                    for index in range(len(dataset)):
                        dataset.load_image(index)
        datasets.stretch(dataset, min(images, _LONGEST_EPOCH), batch)
        return TimedDataset(dataset, self.spec.cold)

    def get_dataloader(self, trainer: Any, plain: Plain, path: Any, batch: int, rank: int, mode: str) -> Any:
        if self._watch:
            raise BatchHalved(f"Out of memory at batch {self.spec.request.settings.batch}; Ultralytics halved it.")
        loader = plain(path, batch, rank, mode)
        if mode != "train":
            return Feed(loader, lambda feed: self.watch.validate(feed))
        return Feed(loader, lambda feed: self.watch.stress_test(feed) if self.stress_test else self.watch.train(feed))

    def validate(self, trainer: Any, plain: Plain) -> Any:
        start = time.perf_counter()
        result = plain()
        self._validated_at = time.perf_counter()
        self._val_overhead = self._validated_at - start - self.watch.validating
        return result

    def after_callbacks(self, trainer: Any, event: str) -> None:
        if event == "on_train_start":
            self._watch = Stopwatch(trainer, self.spec.request, self.clock, self._beat, self.spec.slow_start)
            self._startup = time.perf_counter() - self._started - self._cache_seconds
            self._beat()
        elif event == "on_train_epoch_end":
            self._validated_at = time.perf_counter()
            if self.watch.closed:
                self._finish(trainer)
        elif event == "on_train_epoch_start" and self.watch.timed.steps:
            self._gap = time.perf_counter() - self._validated_at
            if not self.stress_test:
                self._finish(trainer)

    def _finish(self, trainer: Any) -> None:
        watch, timed, effective = self.watch, self.watch.timed, self._applied.in_effect(trainer)
        val_seconds, guard = 0.0, self._applied.guard
        if watch.validated and self.spec.job.arg("val"):
            val = trainer.test_loader
            sharing = effective.ranks if loaders.is_sharded(val) else 1
            val_seconds = self._val_overhead + watch.full_validation(val, self.spec.val_images / sharing)
        self.report = BurstReport(
            effective=effective,
            images=sum(s.images for s in timed.steps),
            steps=len(timed.steps),
            seconds=timed.seconds,
            wait=timed.wait,
            transfer=sum(s.transfer for s in timed.steps),
            cpu=timed.cpu,
            load=sum(s.load for s in timed.steps),
            augment=sum(s.augment for s in timed.steps),
            window=timed.span,
            startup=self._startup - guard.check_seconds + max(0.0, watch.warm[0].work - timed.steps[-1].work),
            cache_per_image=self._cache_per_image,
            full_val_seconds=val_seconds,
            gap=self._gap,
            closed_augment_per_image=watch.closed[0].augment / watch.closed[0].images if watch.closed else None,
            ram_bytes=_peak_ram([pid for loader in loaders.of(trainer) for pid in loaders.worker_pids(loader)]),
            gpu_bytes=device.peak_memory(trainer.device),
            accelerations=guard.usage(),
            check_seconds=guard.check_seconds,
        )
        for loader in loaders.of(trainer):
            loaders.close(loader)
        raise Finished


def run_burst(spec: BurstSpec, folder: Path, rank: int, beat: Callable[[], None]) -> BurstReport:
    request, settings = spec.request, spec.request.settings
    group = Group.local(rank, settings.ranks, folder) if settings.ranks > 1 else None
    stress_test = request.purpose == STRESS_TEST
    applied = Applied(settings, group, spec.cores[rank] if spec.cores else (), request.stock, check=stress_test)
    burst = Burst(spec, applied, beat)
    train_piece(spec, folder, applied, burst, burst.clock, val=stress_test, close_mosaic_next=stress_test)
    return burst.report

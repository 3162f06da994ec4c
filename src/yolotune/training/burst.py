"""A short piece of the real job: steady training, validation and the checkpoint, run by the real trainer."""

import dataclasses
import math
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import psutil
from ultralytics import YOLO

from yolotune.domain.job import buffer_length
from yolotune.domain.protocol import BurstReport, BurstSpec
from yolotune.domain.settings import ultralytics_args
from yolotune.training import apply, device, internals, runtime
from yolotune.training.feed import Feed, TimedDataset
from yolotune.training.ranks import Group, membership
from yolotune.training.stopwatch import Stopwatch

# Long enough that a burst never wraps around, and short enough to cost nothing.
_LONGEST_EPOCH = 20_000


class Finished(BaseException):
    """Leaves the trainer without its final validation, plots and clean-up."""

    def __init__(self, report: BurstReport) -> None:
        self.report = report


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


def _bursting(base: Any, spec: BurstSpec, beat: Callable[[], None]) -> Any:
    started = time.perf_counter()
    settings, soak = spec.request.settings, spec.request.purpose == "soak"

    class BurstTrainer(base):  # type: ignore[misc]
        watch: Stopwatch
        cache_per_image = cache_seconds = val_overhead = validated_at = 0.0

        @property
        def accumulate(self) -> int:
            """The stopwatch says when the optimizer steps; Ultralytics' warm-up would do it on every batch."""
            return 0 if hasattr(self, "watch") and self.watch.step_now else sys.maxsize

        @accumulate.setter
        def accumulate(self, value: int) -> None:
            pass

        def build_optimizer(self, model: Any, **options: Any) -> Any:
            """`optimizer=auto` chooses by the real job's length. The weight decay is restated from our `accumulate`."""
            nbs, batch = self.args.nbs, self.batch_size
            options["iterations"] = math.ceil(spec.train_images / max(batch, nbs)) * spec.job.epochs
            options["decay"] = self.args.weight_decay * batch * max(round(nbs / batch), 1) / nbs
            return super().build_optimizer(model, **options)

        def build_dataset(self, img_path: Any, mode: str = "train", batch: int | None = None) -> Any:
            beat()
            dataset, caching = internals.build_cached(partial(super().build_dataset, img_path, mode, batch))
            self.cache_seconds += caching
            batch = batch or settings.rank_batch
            images = spec.train_images if mode == "train" else spec.val_images
            if mode == "train":
                self.cache_per_image = caching / len(dataset)
                if hasattr(dataset, "buffer") and internals.cache_in_effect(dataset) != "ram":
                    internals.forget_images(dataset)
                    if images <= buffer_length(images, batch):  # as from the real job's second epoch on
                        for index in range(len(dataset)):
                            dataset.load_image(index)
            internals.stretch(dataset, min(images, _LONGEST_EPOCH), batch)
            return TimedDataset(dataset, spec.cold)

        def get_dataloader(self, dataset_path: Any, batch_size: int = 16, rank: int = 0, mode: str = "train") -> Any:
            if hasattr(self, "watch"):
                raise BatchHalved(f"Out of memory at batch {settings.batch}; Ultralytics halved it.")
            loader = super().get_dataloader(dataset_path, batch_size, rank, mode)
            if mode != "train":
                return Feed(loader, lambda feed: self.watch.validate(feed))
            return Feed(loader, lambda feed: self.watch.soak(feed) if soak else self.watch.train(feed))

        def _setup_train(self) -> None:
            device.limit_memory(self.device, spec.gpu_bytes)
            super()._setup_train()
            self.effective = apply.in_effect(self, settings)
            self.watch = Stopwatch(self, spec.request, beat)
            self.startup = time.perf_counter() - started - self.cache_seconds
            beat()

        def preprocess_batch(self, batch: Any) -> Any:
            start = time.perf_counter()
            batch = super().preprocess_batch(batch)
            self.watch.transfer += time.perf_counter() - start
            return batch

        def optimizer_step(self) -> None:
            device.synchronise(self.device)
            start = time.perf_counter()
            super().optimizer_step()
            device.synchronise(self.device)
            self.watch.optimizer_seconds.append(time.perf_counter() - start)

        def validate(self) -> Any:
            start = time.perf_counter()
            result = super().validate()
            self.validated_at = time.perf_counter()
            self.val_overhead = self.validated_at - start - self.watch.validating
            return result

        def run_callbacks(self, event: str) -> None:
            super().run_callbacks(event)
            if event == "on_train_epoch_end":
                self.validated_at = time.perf_counter()
                if self.watch.closed:
                    raise Finished(self.report())
            elif event == "on_train_epoch_start" and self.watch.timed.steps:
                self.gap = time.perf_counter() - self.validated_at
                if not soak:
                    raise Finished(self.report())

        def report(self) -> BurstReport:
            watch, timed, val = self.watch, self.watch.timed, getattr(self, "test_loader", None)
            loaders = [self.train_loader, *([val] if val else [])]
            val_seconds = 0.0
            if val and watch.validated and spec.job.arg("val"):
                sharing = self.effective.ranks if len(val.sampler) < len(val.dataset) else 1
                val_seconds = self.val_overhead + watch.full_validation(val, spec.val_images / sharing)
            report = BurstReport(
                effective=self.effective,
                images=sum(s.images for s in timed.steps),
                steps=len(timed.steps),
                seconds=timed.seconds,
                wait=timed.wait,
                transfer=timed.transfer,
                cpu=timed.cpu,
                load=sum(s.load for s in timed.steps),
                augment=sum(s.augment for s in timed.steps),
                window=timed.span,
                startup=self.startup + max(0.0, watch.warm[0].work - timed.steps[-1].work),
                cache_per_image=self.cache_per_image,
                full_val_seconds=val_seconds,
                gap=self.gap,
                closed_augment_per_image=watch.closed[0].augment / watch.closed[0].images if watch.closed else None,
                ram_bytes=_peak_ram([pid for loader in loaders for pid in internals.worker_pids(loader)]),
                gpu_bytes=device.peak_memory(self.device),
            )
            for loader in loaders:
                internals.close_loader(loader)
            return report

    return BurstTrainer


def run_burst(spec: BurstSpec, folder: Path, rank: int, beat: Callable[[], None]) -> BurstReport:
    request, settings = spec.request, spec.request.settings
    # A burst needs a second epoch to end in, and mosaic in its first unless the job never has any.
    epochs = max(spec.job.epochs, 3)
    never_mosaic = spec.job.arg("close_mosaic") >= spec.job.epochs
    args = apply.accepted(ultralytics_args(dataclasses.replace(spec.job, epochs=epochs), settings))
    args |= {"project": str(folder), "name": "run", "exist_ok": True, "plots": False, "verbose": False, "show": False}
    args |= {"fraction": 1.0, "split": "val", "time": None, "save_period": -1, "save_json": False}
    args["close_mosaic"] = epochs if never_mosaic else 1
    if request.purpose == "soak":
        args |= {"val": True, "close_mosaic": epochs if never_mosaic else epochs - 1}

    group = Group.local(rank, settings.ranks, folder) if settings.ranks > 1 else None
    with (
        runtime.process_settings(settings, spec.cores[rank] if spec.cores else ()),
        runtime.claimed_devices(settings.devices) as args["device"],
        membership(group),
    ):
        model = YOLO(args.pop("model"), task=args.pop("task"))
        base = internals.trainer_class(model, spec.job.trainer)
        trainer = _bursting(apply.with_settings(base, None if request.stock else settings, group), spec, beat)
        try:
            model.train(trainer=trainer, **args)
        except Finished as finished:
            return finished.report
    raise RuntimeError("The trainer returned before the burst had ended.")

"""Keeps a trial's datasets and loaders for the next trainer, as long as the settings that made them do not change."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from yolotune import knobs
from yolotune.domain.job import fits_the_buffer
from yolotune.domain.protocol import TrialSpec
from yolotune.training.compat import datasets, decoding
from yolotune.training.trial import fixed_batches
from yolotune.training.trial.feed import Feed, TimedDataset
from yolotune.training.trial.worker_pause import WorkerPause

# Long enough that a trial never wraps around, and short enough to cost nothing.
_LONGEST_EPOCH = 20_000
_HELD_IMAGES = 32  # enough that their count of labels is typical


def _has_buffer(dataset: Any) -> bool:
    """Return whether the dataset keeps only its latest images, for mosaic."""
    return hasattr(dataset, "buffer") and datasets.cache_in_effect(dataset) != "ram"


class LoaderCache:
    def __init__(self, folder: Path) -> None:
        self._gates = {mode: WorkerPause(folder / mode) for mode in ("train", "val")}
        self._datasets: dict[str, tuple[Any, TimedDataset]] = {}
        self._feeds: dict[str, tuple[Any, Feed]] = {}
        self._held: list[Any] = []
        self.cache_per_image = self.cache_seconds = 0.0

    def _build(self, spec: TrialSpec, build: Callable[[], Any], mode: str, batch: int) -> TimedDataset:
        dataset, caching = datasets.build_cached(build)
        self.cache_seconds += caching
        if loading := decoding.loading_of(dataset):
            start = time.perf_counter()
            loading.fill(spec.cached_share)
            self.cache_seconds += time.perf_counter() - start
        images = spec.train_images if mode == "train" else spec.val_images
        if mode == "train":
            self.cache_per_image = caching / len(dataset)
            if _has_buffer(dataset):
                datasets.forget_images(dataset)
                if fits_the_buffer(images, batch):  # as from the real job's second epoch on
                    for index in range(len(dataset)):
                        dataset.load_image(index)
        dataset = datasets.repeated_to_length(dataset, min(images, _LONGEST_EPOCH), batch, spec.job.own_dataset)
        return TimedDataset(dataset, spec.cold, self._gates[mode], spec.job.own_dataset)

    def dataset(self, spec: TrialSpec, trainer: Any, build: Callable[[], Any], mode: str, batch: int) -> TimedDataset:
        # The key includes `cache` because AutoBatch builds a dataset without it.
        key = spec.job.data, spec.images, batch, trainer.args.cache, knobs.in_the_loader(spec.request.settings)
        if self._datasets.get(mode, (None,))[0] != key:
            if (earlier := self._datasets.pop(mode, None)) and earlier[0][-1] != key[-1]:
                self._held = []
            self._datasets[mode] = key, self._build(spec, build, mode, batch)
        return self._datasets[mode][1]

    def feed(
        self, spec: TrialSpec, build: Callable[[], Any], mode: str, batch: int, script: Callable[[Feed], Iterator[Any]]
    ) -> Feed:
        """Return the loader for these settings, reused if possible.

        Its workers start when it is first asked for a batch.
        """
        settings = spec.request.settings
        named = (k.name for k in knobs.KNOBS if k.scope == "loader" and (mode != "train" or k.part != "validation"))
        key = (
            spec.job.data,
            spec.images,
            batch,
            spec.request.stock and settings.workers,
            knobs.in_the_loader(settings),
            *map(settings.get, named),
        )
        if self._feeds.get(mode, (None,))[0] != key:
            if mode in self._feeds:
                self._feeds.pop(mode)[1].close()
            # Every loader shuffles the same way, so a new one would find its first images still in the mosaic buffer.
            kept = self._datasets.get(mode) if mode == "train" else None
            if kept and _has_buffer(kept[1]) and not fits_the_buffer(spec.train_images, batch):
                datasets.forget_images(kept[1])
            self._feeds[mode] = key, Feed(build(), script, self._gates[mode])
        feed = self._feeds[mode][1]
        feed.script = script
        return feed

    def release_trainer(self, own_dataset: bool) -> None:
        """Drop the feeds' scripts, which keep the trainer and its model in memory.

        With `own_dataset`, drop the datasets and loaders too: the user's next trainer builds its own.
        """
        for _, feed in self._feeds.values():
            feed.script = lambda feed: iter(())
            if own_dataset:
                feed.close()
        if own_dataset:
            self._datasets, self._feeds = {}, {}

    def pause(self) -> None:
        for gate in self._gates.values():
            gate.shut()

    def held_batches(self, feed: Feed) -> list[Any]:
        """Return two training batches held in memory.

        They cost the device the same, whichever dataset they came from.
        """
        if not self._held:
            indices = list(range(min(_HELD_IMAGES, len(feed.dataset))))
            self._held = fixed_batches.load(feed.dataset, indices, fewest=8, seconds=0.5)[0]
        batch = partial(fixed_batches.batch_of, feed.loader, self._held, feed.batch_size)
        return [batch(), batch(feed.batch_size + 1)]

"""Stand-ins for the dataset and the loaders that note the time, and decide when a burst's epoch ends."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from typing import Any

import psutil

from yolotune.training.compat import datasets, loaders


class TimedDataset:
    """Sends the cost of each image along with it, from whichever process loaded it."""

    def __init__(self, dataset: Any, cold: bool) -> None:
        self.inner = dataset
        self.cold = cold and hasattr(os, "posix_fadvise")

    def __getattr__(self, name: str) -> Any:
        if name == "inner" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.inner, name)

    def __len__(self) -> int:
        return len(self.inner)

    def __getitem__(self, index: int) -> Any:
        if self.cold:
            self._evict(index)
        start = time.perf_counter()
        if getattr(self.inner, "max_buffer_length", 0) > 1:
            self.inner.load_image(index)  # lands in the mosaic buffer, where the next line finds it
        loaded = time.perf_counter()
        item = self.inner[index]
        item["_load"], item["_augment"] = loaded - start, time.perf_counter() - loaded
        return item

    def _evict(self, index: int) -> None:
        for path in datasets.image_files(self.inner, index):
            with contextlib.suppress(OSError), open(path, "rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


class Feed:
    """A loader whose epoch is whatever `script` yields."""

    def __init__(self, loader: Any, script: Callable[["Feed"], Iterator[Any]]) -> None:
        self.loader = loader
        self.script = script
        self._batches: Iterator[Any] = iter(())

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        self._batches = iter(self.loader)
        return self.script(self)

    def next_batch(self) -> Any:
        if (batch := next(self._batches, None)) is None:
            self._batches = iter(self.loader)
            batch = next(self._batches)
        return batch

    def fetch(self) -> tuple[Any, dict[str, Any]]:
        """A batch of a `TimedDataset`, and what it tells of its `Step`."""
        batch = self.next_batch()
        return batch, {"images": len(batch["img"])} | {
            key: float(sum(batch.pop(f"_{key}"))) for key in ("load", "augment")
        }

    @property
    def backlog(self) -> int:
        """How many batches the workers prepare ahead."""
        return int(self.loader.num_workers * (self.loader.prefetch_factor or 0))

    def drain(self, batch_seconds: float) -> None:
        """Throw away what was prefetched during the slow first steps, up to the first batch that must be awaited."""
        for _ in range(2 * self.backlog):
            start = time.perf_counter()
            self.next_batch()
            if time.perf_counter() - start > batch_seconds / self.loader.num_workers / 2:
                return

    def settle(self, seconds: float) -> None:
        """Wait, for so long at most, until the workers have filled their queue and gone idle."""
        workers = [psutil.Process(pid) for pid in loaders.worker_pids(self.loader)]
        deadline, before = time.perf_counter() + seconds, None
        while workers and time.perf_counter() < deadline:
            used = sum(sum(worker.cpu_times()[:2]) for worker in workers)
            if used == before:
                return
            before = used
            time.sleep(0.06)

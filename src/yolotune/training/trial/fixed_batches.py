"""Batches held in memory, on which the device is timed without its loader."""

import copy
import time
from typing import Any

import torch

from yolotune.training.compat import loaders


def load(dataset: Any, indices: list[int], fewest: int, seconds: float) -> tuple[list[Any], float]:
    """Load items of a `TimedDataset` for `seconds`, but at least `fewest`.

    Return them and the mean seconds per item.
    """
    items, start = [], time.perf_counter()
    for index in indices:
        items.append(dataset[index])
        if len(items) >= fewest and time.perf_counter() - start > seconds:
            break
    loading = sum(item.pop("_load") + item.pop("_augment") for item in items)
    return items, loading / max(1, len(items))


def batch_of(loader: Any, items: list[Any], size: int, first: int = 0) -> Any:
    """Build a batch of `size` by cycling through the items, collated and pinned as the loader would."""
    batch = loader.collate_fn([copy.deepcopy(items[(first + index) % len(items)]) for index in range(size)])
    if loader.pin_memory and torch.cuda.is_available():
        return {key: value.pin_memory() if hasattr(value, "pin_memory") else value for key, value in batch.items()}
    return batch


class ValidationBatch:
    """The middle batch of a validation loader. The images are sorted by shape, so this batch's shape is typical."""

    def __init__(self, loader: Any) -> None:
        batches = loaders.index_batches(loader)
        self._loader, self._indices = loader, batches[(len(batches) - 1) // 2] if batches else []
        self._items, self.loading = load(loader.dataset, self._indices, fewest=2, seconds=0.15)
        self.images = len(self._indices)

    def collated(self) -> Any:
        return batch_of(self._loader, self._items, self.images)

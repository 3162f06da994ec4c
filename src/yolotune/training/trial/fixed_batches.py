"""Batches held in memory, on which the device is timed without its loader."""

import copy
import time
from typing import Any

import torch

from yolotune.training.compat import loaders


def load(dataset: Any, indices: list[int], fewest: int, seconds: float) -> tuple[list[Any], float]:
    """Items of a `TimedDataset`, for as long as `seconds` allow, and the time that one took to load."""
    items, start = [], time.perf_counter()
    for index in indices:
        items.append(dataset[index])
        if len(items) >= fewest and time.perf_counter() - start > seconds:
            break
    loading = sum(item.pop("_load") + item.pop("_augment") for item in items)
    return items, loading / max(1, len(items))


def batch_of(loader: Any, items: list[Any], size: int, first: int = 0) -> Any:
    """The items in turn, as the loader would deliver so many."""
    batch = loader.collate_fn([copy.deepcopy(items[(first + index) % len(items)]) for index in range(size)])
    if loader.pin_memory and torch.cuda.is_available():
        return {key: value.pin_memory() if hasattr(value, "pin_memory") else value for key, value in batch.items()}
    return batch


class ValidationBatch:
    """The middle one of a validation loader. Its images are sorted by shape, so that one's is typical."""

    def __init__(self, loader: Any) -> None:
        batches = loaders.index_batches(loader)
        self._loader, self._indices = loader, batches[(len(batches) - 1) // 2] if batches else []
        self._items, self.loading = load(loader.dataset, self._indices, fewest=2, seconds=0.15)
        self.images = len(self._indices)

    def collated(self) -> Any:
        return batch_of(self._loader, self._items, self.images)

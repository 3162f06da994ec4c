"""Keeps the methods that accelerations put on one dataset from answering for a wrapper or a copy of it."""

import copy
import sys
from collections.abc import Callable, Iterable
from typing import Any

from torch.utils.data import Subset
from torch.utils.data._utils.fetch import _MapDatasetFetcher
from ultralytics.data.base import BaseDataset
from ultralytics.data.dataset import ClassificationDataset

from yolotune.training.seams import Overlay

_OURS = "_yolotune_added"


class WholeBatches:
    """A dataset's `__getitems__`, which a loader calls for whole batches, so that `dataset[index]` is unchanged.

    A wrapper that forwards unknown attributes has it too, and torch would then skip the wrapper's own `__getitem__`.
    Only the caller knows which of the two it has asked.
    """

    def __init__(self, dataset: Any, items: Callable[[list[int]], list[Any]]) -> None:
        self._dataset, self._items = dataset, items

    def of(self, asked: Any, indices: list[int]) -> list[Any]:
        return self._items(indices) if asked is self._dataset else [asked[index] for index in indices]

    def __call__(self, indices: list[int]) -> list[Any]:
        caller = sys._getframe(1).f_locals.get("self")
        return self.of(caller.dataset if isinstance(caller, _MapDatasetFetcher | Subset) else self._dataset, indices)


def _copy_without_ours(dataset: Any) -> Any:
    other = copy.copy(Overlay(dataset, __reduce_ex__=dataset.__reduce_ex__))  # the usual way, as if this did not exist
    for name in vars(other).pop(_OURS, ()):
        vars(other).pop(name, None)
    return other


def keep_from_copies(dataset: Any, names: Iterable[str]) -> None:
    """Leave these attributes out of a shallow copy, where they would go on reading the original's images."""
    if ours := tuple(names):
        setattr(dataset, _OURS, ours)
        BaseDataset.__copy__ = ClassificationDataset.__copy__ = _copy_without_ours

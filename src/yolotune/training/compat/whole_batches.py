"""Lets an acceleration make a dataset's batches for a loader, while `dataset[index]` is unchanged."""

import functools
import sys
from typing import Any, Protocol

from torch.utils.data import Subset
from torch.utils.data._utils.fetch import _MapDatasetFetcher

from yolotune.training.overrides import override
from yolotune.training.usercode import origin


class BatchMaker(Protocol):
    def items(self, indices: list[int]) -> list[Any]:
        """Return samples in a form that only `collate` knows."""

    def collate(self, items: list[Any]) -> Any:
        """Return a batch of those samples, or of plain ones."""


class WholeBatches:
    """A dataset's `__getitems__`. Only a loader that reads this very dataset, with our `collate`, gets our samples.

    A wrapper that forwards unknown attributes has it too, and torch would then skip the wrapper's own `__getitem__`.
    Only the caller knows which of the two it has asked, and how it will collate.
    """

    def __init__(self, dataset: Any, maker: BatchMaker) -> None:
        self._dataset, self._maker = dataset, maker

    def of(self, asked: Any, indices: list[int]) -> list[Any]:
        return self._maker.items(indices) if asked is self._dataset else [asked[index] for index in indices]

    def serves(self, asked: Any, collate: Any) -> bool:
        """Return whether a loader with this dataset and this collate function gets our samples."""
        if type(collate) is functools.partial and origin.is_ours(collate):  # as a resumable run wraps it
            collate = collate.args[0]
        return asked is self._dataset and getattr(collate, "__self__", None) is self._maker

    def __call__(self, indices: list[int]) -> list[Any]:
        caller = sys._getframe(1).f_locals.get("self")
        if isinstance(caller, _MapDatasetFetcher) and self.serves(caller.dataset, caller.collate_fn):
            return self._maker.items(indices)
        asked = caller.dataset if isinstance(caller, _MapDatasetFetcher | Subset) else self._dataset
        return [asked[index] for index in indices]


def made_by(maker: BatchMaker, dataset: Any) -> None:
    override(dataset, "__getitems__", WholeBatches(dataset, maker))
    override(dataset, "collate_fn", maker.collate)

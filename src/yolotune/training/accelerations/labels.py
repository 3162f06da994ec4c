"""Gives a loader's workers the dataset's labels and paths as a few arrays, which they share.

Reading a Python object changes its reference count, so a forked worker slowly copies a list of them. The trainer's own
process keeps the lists: the user's code may change them, and a worker sees them as they were when it started.
"""

import contextlib
import functools
import itertools
import pickle
import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from yolotune.training import garbage
from yolotune.training.accelerations import Accelerator, Unavailable, described
from yolotune.training.accelerations.checks import compare
from yolotune.training.compat import datasets, loaders, transforms
from yolotune.training.seams import replaced
from yolotune.training.trainer import is_trial
from yolotune.training.usercode.dependencies import Code

_AUDITED = 16  # items of each list


class _Joined:
    """Sequences that lie end to end in one."""

    def __init__(self, parts: Sequence[Any], whole: Any) -> None:
        self._ends, self._whole = np.cumsum([0, *map(len, parts)]), whole

    def __len__(self) -> int:
        return len(self._ends) - 1

    def _span(self, index: int) -> range:
        index = range(len(self))[index]
        return range(self._ends[index], self._ends[index + 1])

    def __getitem__(self, index: int) -> Any:
        span = self._span(index)
        return self._whole[span.start : span.stop]


class _Pickles(_Joined):
    def __getitem__(self, index: int) -> Any:
        return pickle.loads(super().__getitem__(index))


class _Lists(_Joined):
    def __getitem__(self, index: int) -> Any:
        return [self._whole[each] for each in self._span(index)]


class _Dicts:
    def __init__(self, rows: Sequence[dict[str, Any]]) -> None:
        self._count, self._columns = len(rows), {key: in_arrays([row[key] for row in rows]) for key in rows[0]}

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Any:
        return {key: column[index] for key, column in self._columns.items()}


def in_arrays(values: Sequence[Any]) -> Any:
    """Return a read-only sequence of equal values, which holds only a few Python objects."""
    kinds = set(map(type, values))
    if kinds == {dict} and values[0] and len(set(map(tuple, values))) == 1:
        return _Dicts(values)
    if kinds == {list}:
        return _Lists(values, in_arrays([*itertools.chain.from_iterable(values)]))
    if (
        kinds == {np.ndarray}
        and values[0].ndim
        and len({(each.dtype, each.ndim, each.shape[1:]) for each in values}) == 1
    ):
        return _Joined(values, np.concatenate(values))
    pickled = [*map(pickle.dumps, values)]
    return _Pickles(pickled, b"".join(pickled))


class Labels(Accelerator):
    rehearsed, counted = False, "starts of workers"
    _on, _starts, _plain_starts = False, 0, 0

    def _loaders(self) -> list[Any]:
        return [] if is_trial(self.trainer) else [each for each in loaders.of(self.trainer) if each.num_workers]

    def depends_on(self) -> list[Code]:
        return [code for loader in self._loaders() for code in transforms.code_of_a_sample(loader.dataset)]

    def install(self) -> None:
        self._on = True
        for loader in self._loaders():
            loaders.around_each_start(loader, __name__, functools.partial(self._started, loader.dataset))

    def undo(self) -> None:
        self._on = False

    def after_callbacks(self, trainer: Any, event: str) -> None:
        if self.fallback_reason:
            raise Unavailable(self.fallback_reason)
        if event == "on_train_epoch_start":  # after running out of memory, Ultralytics builds its loaders anew
            self.install()

    def own_counts(self) -> tuple[int, int]:
        return self._starts, self._plain_starts

    def _arrays_for(self, dataset: Any) -> dict[str, Any]:
        found = {}
        for name, values in datasets.lists_that_workers_read(dataset).items():
            found[name] = arrays = in_arrays(values)
            for index in random.Random().sample(range(len(values)), min(_AUDITED, len(values))):
                self.audit.require_same(name, compare.identical(arrays[index], values[index]))
        return found

    def _started(self, dataset: Any, start: Callable[[], Any]) -> Any:
        arrays = {}
        if self._on and not self.dependencies.reason():
            try:
                arrays = self._arrays_for(dataset)
            except Exception as error:
                self.fallback_reason = described(error)
        self._starts, self._plain_starts = self._starts + bool(arrays), self._plain_starts + (not arrays)
        with contextlib.ExitStack() as during:
            for name, values in arrays.items():
                during.enter_context(replaced(dataset, name, values))
            if arrays:
                during.enter_context(garbage.frozen())
            return start()

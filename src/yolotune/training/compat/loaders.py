"""Ultralytics' data loaders and their workers."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.utils.data import BatchSampler
from ultralytics.data import build

from yolotune.training.compat import replaced

NEEDS = ("ultralytics.data.build:InfiniteDataLoader",)


class _OnFirstUse:
    """A loader's iterator, whose workers start when it is first asked for a batch."""

    def __init__(self, start: Callable[[], Any]) -> None:
        self._start, self._started = start, None

    def __next__(self) -> Any:
        self._started = self._started if self._started is not None else self._start()
        assert self._started is not None
        return next(self._started)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._started, name)


@functools.cache
def _starting_late(loader: Any) -> Any:
    class StartingLate(loader):  # type: ignore[misc]
        def _get_iterator(self) -> _OnFirstUse:
            return _OnFirstUse(super()._get_iterator)

    return StartingLate


@dataclass(frozen=True)
class _Factory:
    loader: Any
    changes: dict[str, Any]

    def __call__(self, **given: Any) -> Any:
        given |= self.changes
        if not given["num_workers"]:
            return self.loader(**given | {"prefetch_factor": None, "multiprocessing_context": None})
        return self.loader(**given | {"prefetch_factor": given.get("prefetch_factor") or 4})


def _factory() -> _Factory:
    now = build.InfiniteDataLoader
    return now if isinstance(now, _Factory) else _Factory(now, {})


def options(**changes: Any) -> contextlib.AbstractContextManager[None]:
    """Loaders built inside get these DataLoader options, past Ultralytics' caps. Nested calls add up."""
    now = _factory()
    return replaced(build, "InfiniteDataLoader", _Factory(now.loader, now.changes | changes))


def starting_late() -> contextlib.AbstractContextManager[None]:
    """Loaders built inside start their workers on first use. On older releases, they would do so at once."""
    if not hasattr(build, "InfiniteDataLoader"):
        return contextlib.nullcontext()
    now = _factory()
    return replaced(build, "InfiniteDataLoader", _Factory(_starting_late(now.loader), now.changes))


def of(trainer: Any) -> list[Any]:
    """The training loader, and the validation loader if this rank has one."""
    return [loader for loader in (trainer.train_loader, getattr(trainer, "test_loader", None)) if loader is not None]


def workers(loader: Any) -> list[Any]:
    """Its worker processes, once they have been started."""
    iterator = getattr(loader, "iterator", None)
    return [] if getattr(iterator, "_shutdown", True) else list(loader.iterator._workers)


def index_batches(loader: Any) -> list[list[int]]:
    """One epoch's batches, as indices into the dataset."""
    return list(BatchSampler(loader.sampler, loader.batch_size, drop_last=False))


def is_sharded(loader: Any) -> bool:
    """Whether all ranks share this loader's split. On older releases rank 0 validates alone."""
    return hasattr(loader.sampler, "num_replicas")


def close(loader: Any) -> None:
    """Ends its workers, and lets go of the batches that they have queued."""
    if workers(loader):
        loader.iterator._shutdown_workers()
    loader.iterator = None

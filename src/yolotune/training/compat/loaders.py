"""Ultralytics' data loaders and their workers."""

import contextlib
from dataclasses import dataclass
from typing import Any

from ultralytics.data import build

from yolotune.training.compat import replaced

NEEDS = ("ultralytics.data.build:InfiniteDataLoader",)


@dataclass(frozen=True)
class _Factory:
    loader: Any
    changes: dict[str, Any]

    def __call__(self, **given: Any) -> Any:
        given |= self.changes
        depth = (given.get("prefetch_factor") or 4) if given["num_workers"] else None
        return self.loader(**given | {"prefetch_factor": depth})


def options(**changes: Any) -> contextlib.AbstractContextManager[None]:
    """Loaders built inside get these DataLoader options, past Ultralytics' caps. Nested calls add up."""
    now = build.InfiniteDataLoader
    factory = _Factory(now.loader, now.changes | changes) if isinstance(now, _Factory) else _Factory(now, changes)
    return replaced(build, "InfiniteDataLoader", factory)


def of(trainer: Any) -> list[Any]:
    """The training loader, and the validation loader if this rank has one."""
    return [loader for loader in (trainer.train_loader, getattr(trainer, "test_loader", None)) if loader is not None]


def worker_pids(loader: Any) -> list[int]:
    return [worker.pid for worker in getattr(loader.iterator, "_workers", ())]


def is_sharded(loader: Any) -> bool:
    """Whether all ranks share this loader's split. On older releases rank 0 validates alone."""
    return hasattr(loader.sampler, "num_replicas")


def close(loader: Any) -> None:
    if worker_pids(loader):
        loader.iterator._shutdown_workers()

"""Ultralytics' data loaders and their workers."""

import contextlib
import functools
import multiprocessing
import os
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import BatchSampler, get_worker_info

from yolotune.inputs import features
from yolotune.training.lifeline import die_with
from yolotune.training.seams import replaced
from yolotune.training.usercode.origin import is_upstream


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


def _start_anew(loader: Any, options: dict[str, Any], at_once: bool) -> None:
    close(loader)
    loader.num_workers = options.get("num_workers", loader.num_workers)
    if loader.num_workers:
        loader.prefetch_factor = options.get("prefetch_factor") or loader.prefetch_factor or 4
        loader.multiprocessing_context = options.get("multiprocessing_context")
    else:
        loader.prefetch_factor = None
    if features.starts_workers_at_once():
        if loader.generator:  # its first iterator has drawn from it
            loader.generator.manual_seed(loader.generator.initial_seed())
        loader.iterator = loader._get_iterator() if at_once else _OnFirstUse(loader._get_iterator)


class NotStarted(Exception):
    """A loader was built, but could not be restarted with our options."""


def built_with(trainer: Any, build: Callable[[], Any], mode: str, options: dict[str, Any], late: bool) -> Any:
    """Build a loader and give it these DataLoader options, even beyond Ultralytics' limits.

    With `late`, its workers start on first use, as they always do on newer releases. A loader of the user's own class
    is left as it is.
    """
    if not (options or late):
        return build()
    base: Any = type(trainer).__base__
    holds_back = features.starts_workers_at_once() and is_upstream(base.get_dataloader)
    if holds_back:
        asked = trainer.args.workers * (1 if mode == "train" or trainer.args.task == "classify" else 2)
        options = {"num_workers": min(asked, (os.cpu_count() or 1) // max(1, torch.cuda.device_count()))} | options
    with replaced(trainer.args, "workers", 0) if holds_back else contextlib.nullcontext():
        loader = build()
    started = features.starts_workers_at_once() and not (holds_back or late)
    if started and options.get("num_workers") in {None, loader.num_workers} and "prefetch_factor" not in options:
        return loader  # starting it anew would draw other seeds
    if is_upstream(type(loader).__init__):
        try:
            _start_anew(loader, options, at_once=not late)
        except Exception as error:
            close(loader)
            raise NotStarted(repr(error)) from error
    return loader


@functools.cache
def _watch_the_trainer(worker: int) -> None:
    if (trainer := multiprocessing.parent_process()) and trainer.pid:
        die_with(trainer.pid)


def end_worker_with_its_trainer() -> None:
    """Call this where a batch is made larger than Ultralytics' own, apart from its tensors.

    Such batches fill the workers' pipe, and a worker whose trainer was killed would wait for ever to write its last.
    """
    if get_worker_info():
        _watch_the_trainer(os.getpid())


def around_each_start(loader: Any, name: str, around: Callable[[Callable[[], Any]], Any]) -> None:
    """Have the loader start its workers through `around`, which gets the function that does so. Each name once."""
    if name not in (added := vars(loader).setdefault("_yolotune_around", set())):
        added.add(name)
        loader._get_iterator = functools.partial(around, loader._get_iterator)


def start_again(loader: Any) -> None:
    """On a release that starts a new loader's workers at once, start them again, with the same seeds."""
    if features.starts_workers_at_once():
        _start_anew(loader, {"multiprocessing_context": loader.multiprocessing_context}, at_once=True)


def of(trainer: Any) -> list[Any]:
    """Return the training loader, and the validation loader if this rank has one."""
    return [loader for loader in (trainer.train_loader, getattr(trainer, "test_loader", None)) if loader is not None]


def workers(loader: Any) -> list[Any]:
    """Return the loader's worker processes, or an empty list if they are not running."""
    iterator = getattr(loader, "iterator", None)
    return [] if getattr(iterator, "_shutdown", True) else list(loader.iterator._workers)


def index_batches(loader: Any) -> list[list[int]]:
    """Return one epoch's batches, as indices into the dataset."""
    return list(BatchSampler(loader.sampler, loader.batch_size, drop_last=False))


def is_sharded(loader: Any) -> bool:
    """Return whether the ranks divide this loader's data among them. On older releases rank 0 validates alone."""
    return hasattr(loader.sampler, "num_replicas")


def close(loader: Any) -> None:
    """Stop the loader's workers, and free the batches that they have queued."""
    if workers(loader):
        loader.iterator._shutdown_workers()
    loader.iterator = None

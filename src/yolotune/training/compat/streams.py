"""Where a training loader is in its endless stream of batches, and how to make another go on from there.

Workers run ahead of training, so each batch carries the state that its worker had after making it. The order of the
images is drawn again from the stream's start, which loads none of them.
"""

import contextlib
import functools
import itertools
import pickle
from collections.abc import Callable, Iterator
from typing import Any, TypedDict

import torch
from torch.utils.data import get_worker_info
from ultralytics.data.build import InfiniteDataLoader

from yolotune.training.compat import datasets, loaders, state, transforms
from yolotune.training.seams import Overlay, shadowed

_ON_THE_LOADER = "_yolotune_stream"


class Position(TypedDict):
    generator: Any
    """The state of the loader's generator when its workers started."""
    epochs: list[int]
    """The epoch that a sampler for ranks was set to, for each pass over the dataset that has begun."""
    taken: int
    workers: list[bytes | None]


def state_of_a_process(dataset: Any) -> bytes:
    """Return all that decides the next samples in this process: its random generators, and the mosaic buffer."""
    python, numpy, of_torch = state.host_random_state()
    own = [
        (getattr(each, "seed", None), each.random_generator.bit_generator.state, each.py_random.getstate())
        for each in transforms.albumentations_of(dataset)
    ]
    return pickle.dumps((python, numpy, of_torch.numpy(), own, list(getattr(dataset, "buffer", ()))))


def restore_a_process(dataset: Any, saved: bytes) -> None:
    python, numpy, of_torch, own, buffer = pickle.loads(saved)
    if hasattr(dataset, "buffer") and all(index < len(dataset) for index in buffer):
        if datasets.cache_in_effect(dataset) != "ram":
            datasets.forget_images(dataset)
            for index in buffer:
                dataset.load_image(index)
        dataset.buffer[:] = buffer
    for each, (seed, of_numpy, of_python) in zip(transforms.albumentations_of(dataset), own, strict=False):
        each.seed = seed
        each.random_generator.bit_generator.state = of_numpy
        each.py_random.setstate(of_python)
    state.set_host_random_state((python, numpy, torch.from_numpy(of_torch)))


def _with_the_workers_state(collate: Callable[[Any], Any], items: Any) -> Any:
    loaders.end_worker_with_its_trainer()
    return collate(items), state_of_a_process(get_worker_info().dataset)


def _start_a_worker(plain: Any, saved: list[bytes | None], taken: int, number: int) -> None:
    """Stand in for the worker whose turn this one takes: a new loader gives its first batch to its first worker."""
    earlier = (taken + number) % len(saved)
    torch.manual_seed(torch.initial_seed() - number + earlier)
    if plain:
        plain(earlier)
    if own := saved[earlier]:
        restore_a_process(get_worker_info().dataset, own)


def _index_batches(loader: Any, batches: Any, epochs: list[int]) -> Iterator[Any]:
    for number in itertools.count():
        if number == len(epochs):
            epochs.append(getattr(loader.sampler, "epoch", 0))
        elif hasattr(loader.sampler, "set_epoch"):
            loader.sampler.set_epoch(epochs[number])
        yield from batches


class _Counted(Overlay):
    def __init__(self, iterator: Any, position: Position) -> None:
        super().__init__(iterator, _position=position)

    def __iter__(self) -> "_Counted":
        return self

    def __next__(self) -> Any:
        position, number = self._position, self._position["taken"]
        position["taken"] += 1
        batch = next(self._original)
        if workers := position["workers"]:
            batch, workers[number % len(workers)] = batch
        return batch


class _Stream:
    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self.position: Position | None = None
        self.to_resume: Position | None = None

    def started(self, start: Callable[[], Any]) -> Any:
        loader, resumed, self.to_resume = self._loader, self.to_resume, None
        fresh = Position(
            generator=loader.generator.get_state(), epochs=[], taken=0, workers=[None] * loader.num_workers
        )
        position = self.position = resumed or fresh
        loader.generator.set_state(position["generator"])
        indices, taken = _index_batches(loader, loader.batch_sampler.sampler, position["epochs"]), position["taken"]
        changes: dict[str, Any] = {"batch_sampler": indices}
        if loader.num_workers:
            changes["batch_sampler"] = itertools.islice(indices, taken, None)
            changes["collate_fn"] = functools.partial(_with_the_workers_state, loader.collate_fn)
        if loader.num_workers and resumed:
            saved = list(position["workers"])
            changes["worker_init_fn"] = functools.partial(_start_a_worker, loader.worker_init_fn, saved, taken)
        with contextlib.ExitStack() as during:
            for name, value in changes.items():
                during.enter_context(shadowed(loader, name, value))
            iterator = start()
        if not loader.num_workers:  # now, as a reset may come before the next batch
            next(itertools.islice(indices, taken, taken), None)
        return _Counted(iterator, position)


def follow(loader: Any) -> None:
    """Follow a new loader's position. A loader of the user's own class is left as it is."""
    if type(loader) is InfiniteDataLoader and loader.generator and loader.batch_size:
        setattr(loader, _ON_THE_LOADER, stream := _Stream(loader))
        loaders.around_each_start(loader, __name__, stream.started)
        loaders.start_again(loader)


def is_followed(loader: Any) -> bool:
    return hasattr(loader, _ON_THE_LOADER)


def state_of(loader: Any) -> dict[str, Any]:
    is_running = is_followed(loader) and loader.iterator is not None
    position, generator = is_running and getattr(loader, _ON_THE_LOADER).position, getattr(loader, "generator", None)
    return {"position": pickle.loads(pickle.dumps(position or None)), "generator": generator and generator.get_state()}


def restore(loader: Any, saved: dict[str, Any], same_stream: bool) -> None:
    """Go on where the saved loader was. Unless it made the `same_stream` of batches, only draw no order twice."""
    if is_followed(loader):
        loaders.close(loader)
    if getattr(loader, "generator", None) and saved["generator"] is not None:
        loader.generator.set_state(saved["generator"])
    if is_followed(loader):
        getattr(loader, _ON_THE_LOADER).to_resume = saved["position"] if same_stream else None
        if saved["position"]:
            loader.iterator = loader._get_iterator()

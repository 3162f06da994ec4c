"""Ultralytics' datasets: their per-image lists, their mosaic buffer and their caches."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any

from ultralytics.data.base import BaseDataset

from yolotune.domain.job import buffer_length
from yolotune.training.compat.whole_batches import WholeBatches
from yolotune.training.seams import replaced

_PER_IMAGE_LISTS = ("labels", "im_files", "npy_files", "ims", "im_hw0", "im_hw", "samples", "img_cache")
_BUFFER_LISTS = ("buffer", "ims", "im_hw0", "im_hw")


def is_of_classes(dataset: Any) -> bool:
    return hasattr(dataset, "samples")


def build_cached(create: Callable[[], Any]) -> tuple[Any, float]:
    """Build a dataset and fill its image cache. Return it and the seconds that filling took."""
    fill, seconds = BaseDataset.cache_images, []

    def timed(dataset: Any) -> None:
        start = time.perf_counter()
        fill(dataset)
        seconds.append(time.perf_counter() - start)

    start = time.perf_counter()
    with replaced(BaseDataset, "cache_images", timed):
        dataset = create()
    if is_of_classes(dataset) and cache_in_effect(dataset) != "none":  # classification fills it on first use
        for index in range(len(dataset)):
            dataset[index]
        seconds.append(time.perf_counter() - start)
    return dataset, sum(seconds)


class Repeated:
    """A view of a dataset's items in a given order, for a custom dataset whose per-image lists we do not know."""

    def __init__(self, dataset: Any, order: list[int]) -> None:
        self.distinct, self.order = dataset, order

    def __getattr__(self, name: str) -> Any:
        if name == "distinct" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.distinct, name)

    def __len__(self) -> int:
        return len(self.order)

    def __getitem__(self, index: int) -> Any:
        return self.distinct[self.order[index]]

    def __getitems__(self, indices: list[int]) -> list[Any]:
        return items(self.distinct, [self.order[index] for index in indices])


def innermost(dataset: Any) -> Any:
    """Return the job's own dataset, without a trial's wrappers."""
    dataset = getattr(dataset, "untimed", dataset)
    return dataset.distinct if isinstance(dataset, Repeated) else dataset


def _order(dataset: Any, length: int, batch: int) -> list[int]:
    count = len(dataset)
    if not getattr(dataset, "rect", False):
        return [i % count for i in range(length)]
    # Each batch must keep to the images that share its shape.
    blocks = [range(start, min(start + batch, count)) for start in range(0, count, batch)]
    return [(block := blocks[i // batch % len(blocks)])[i % batch % len(block)] for i in range(length)]


def repeated_to_length(dataset: Any, length: int, batch: int, own: bool) -> Any:
    """Return the dataset with its images repeated up to `length`.

    A small sample would stay in the mosaic buffer, which would then act as a cache. The repeats miss the buffer as
    often as new images would.
    """
    if length <= len(dataset):
        return dataset
    order = _order(dataset, length, batch)
    if not own:
        _repeat_lists(dataset, order, batch)
        return dataset
    if getattr(dataset, "max_buffer_length", 0):
        dataset.max_buffer_length = max(2, len(dataset) * buffer_length(length, batch) // length)
        while len(dataset.buffer) >= dataset.max_buffer_length and cache_in_effect(dataset) != "ram":
            dataset.ims[dataset.buffer.pop(0)] = None
    return Repeated(dataset, order)


def _repeat_lists(dataset: Any, order: list[int], batch: int) -> None:
    count, length = len(dataset), len(order)
    if getattr(dataset, "rect", False):
        dataset.batch = dataset.batch[order]
    for name in _PER_IMAGE_LISTS:
        if (items := getattr(dataset, name, None)) is not None:
            distinct = [items[i] for i in range(count)]
            setattr(dataset, name, [distinct[i] for i in order])
    if hasattr(dataset, "ni"):
        dataset.ni = length
        if dataset.augment:
            dataset.max_buffer_length = buffer_length(length, batch)
            if dataset.cache != "ram" or len(dataset.buffer):
                held = [i for i, image in enumerate(dataset.ims) if image is not None]
                dataset.buffer[:] = held[: max(1, dataset.max_buffer_length - 1)]


def lists_that_workers_read(dataset: Any) -> dict[str, list[Any]]:
    """Return, by name, the per-image lists that loading a sample reads and never changes."""
    names = ["labels", "im_files", "npy_files"]
    if hasattr(dataset, "cache_ram") and (hasattr(dataset, "img_cache") or not dataset.cache_ram):
        names = ["samples"]  # older releases keep their RAM cache in this list
    return {name: values for name in names if type(values := vars(dataset).get(name)) is list}


def forget_images(dataset: Any) -> None:
    """Empty the mosaic buffer. Ultralytics' cache size check leaves it filled when it decides not to cache."""
    for index in getattr(dataset, "buffer", ()):
        dataset.ims[index] = None
    getattr(dataset, "buffer", []).clear()


@contextlib.contextmanager
def buffer_kept(dataset: Any) -> Iterator[None]:
    """Restore the mosaic buffer after the block, whatever images were loaded in it."""
    kept = [(held, list(held)) for name in _BUFFER_LISTS if isinstance(held := getattr(dataset, name, None), list)]
    try:
        yield
    finally:
        for held, items in kept:
            held[:] = items


def items(dataset: Any, indices: list[int]) -> list[Any]:
    """Fetch these items the way a DataLoader does."""
    whole_batches = getattr(dataset, "__getitems__", None)
    if isinstance(whole_batches, WholeBatches):
        return whole_batches.of(dataset, indices)
    return list(whole_batches(indices) if whole_batches else (dataset[index] for index in indices))


def gives_our_samples(loader: Any) -> bool:
    whole_batches = getattr(dataset := innermost(loader.dataset), "__getitems__", None)
    return isinstance(whole_batches, WholeBatches) and whole_batches.serves(dataset, loader.collate_fn)


def image_files(dataset: Any, index: int) -> tuple[str, str]:
    """Return the paths of an image and of its disk-cache file."""
    if isinstance(dataset, Repeated):
        dataset, index = dataset.distinct, dataset.order[index]
    if is_of_classes(dataset):
        return dataset.samples[index][0], str(dataset.samples[index][2])
    return dataset.im_files[index], str(dataset.npy_files[index])


def cache_in_effect(dataset: Any) -> Any:
    if hasattr(dataset, "cache_ram"):
        return "ram" if dataset.cache_ram else "disk" if dataset.cache_disk else "none"
    return dataset.cache if getattr(dataset, "cache", None) in {"ram", "disk"} else "none"

"""A few of a loader's images for a check, taken without a trace."""

from typing import Any

from yolotune.training.compat import datasets, transforms


def batches(loader: Any, count: int, size: int) -> list[Any]:
    """Each is the start of one real batch, whose images share a shape."""
    dataset, batch = getattr(loader.dataset, "untimed", loader.dataset), loader.batch_size
    starts = (number % (len(dataset) // batch) * batch for number in range(count))
    with datasets.buffer_kept(dataset), transforms.albumentations_unmoved(dataset):
        return [
            loader.collate_fn(datasets.items(dataset, [*range(start, start + min(size, batch))])) for start in starts
        ]

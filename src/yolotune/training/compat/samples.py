"""Takes a few of a loader's images for a check, without changing the dataset's state."""

from typing import Any

from yolotune.training.compat import datasets, transforms


def batches(loader: Any, count: int, size: int) -> list[Any]:
    """Return `count` batches of up to `size` images. Each is the start of a real batch, so its images share a shape."""
    dataset, batch = getattr(loader.dataset, "untimed", loader.dataset), loader.batch_size
    starts = (number % (len(dataset) // batch) * batch for number in range(count))
    with datasets.buffer_kept(dataset), transforms.albumentations_rng_preserved(dataset):
        return [
            loader.collate_fn(datasets.items(dataset, [*range(start, start + min(size, batch))])) for start in starts
        ]

"""Supports jobs whose code reads the dataset in its own way. Their trials read the original files in place."""

import contextlib
import os
from collections.abc import Callable, Collection, Iterator
from typing import Any

from ultralytics.data.base import BaseDataset
from ultralytics.data.dataset import ClassificationDataset

from yolotune.inputs import upstream
from yolotune.training.seams import replaced
from yolotune.training.usercode.origin import is_outside, is_upstream
from yolotune.training.usercode.patches import Patch

_READING = ("get_dataset", "build_dataset", "get_dataloader")
_DATA_NAMES = ("dataset", "dataloader", "img2label")


def reads_its_own_way(trainer: Any, patches: list[Patch]) -> bool:
    """Return whether user code reads the dataset.

    If so, we cannot tell which files it needs, so no copy can replace it.
    """
    replacing = (patch for patch in patches if is_outside(patch.value))
    return (
        not all(is_upstream(getattr(trainer, name)) for name in _READING)
        or any(f"{patch.module}.{'.'.join(patch.path)}".startswith("ultralytics.data") for patch in replacing)
        or any(word in patch.path[-1].lower() for patch in patches for word in _DATA_NAMES)
        or upstream.is_changed("data/")
    )


@contextlib.contextmanager
def only(images: Collection[str]) -> Iterator[None]:
    """Limit datasets built inside the block to these images. One that has none of them gets about as many others."""
    names = {os.path.basename(image) for image in images}

    def few(listed: list[Any], file: Callable[[Any], str]) -> list[Any]:
        chosen = [each for each in listed if os.path.basename(file(each)) in names] or listed
        return chosen[:: max(1, len(chosen) // len(names))]

    all_files, all_samples = BaseDataset.get_img_files, ClassificationDataset.verify_images

    def files(dataset: Any, *args: Any, **options: Any) -> list[Any]:
        return few(all_files(dataset, *args, **options), str)

    def samples(dataset: Any) -> Any:
        dataset.samples = few(dataset.samples, lambda sample: str(sample[0]))
        return all_samples(dataset)

    with replaced(BaseDataset, "get_img_files", files), replaced(ClassificationDataset, "verify_images", samples):
        yield

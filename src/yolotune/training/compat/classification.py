"""Ultralytics' classification dataset, and the torchvision transforms that it builds."""

from typing import Any, NamedTuple

import torch
from ultralytics.data.dataset import ClassificationDataset

from yolotune.training.seams import Overlay, with_globals
from yolotune.training.usercode import origin
from yolotune.training.usercode.dependencies import Code

_SHIFTS, _FIXED = {"TranslateX", "TranslateY"}, {"Resize", "CenterCrop"}
_KNOWN = {"torchvision.transforms.transforms", "torchvision.transforms.autoaugment"}  # v2's draw in other ways


class Steps(NamedTuple):
    """A dataset's transforms, apart from the two that turn bytes into floats from 0 to 1."""

    on_pictures: list[Any]
    on_tensors: list[Any]

    @property
    def draw_nothing(self) -> bool:
        """Whether each picture is only resized and cropped in the middle, and so is always the same."""
        return bool(self.on_pictures) and all(type(step).__name__ in _FIXED for step in self.on_pictures)


def reads_by_a_method(dataset: Any) -> bool:
    """Return whether this is a classification dataset of a release in which its `imread` can be replaced."""
    return isinstance(dataset, ClassificationDataset) and hasattr(dataset, "imread")


def files_of(dataset: Any) -> list[str]:
    return [sample[0] for sample in dataset.samples]


def code_of_a_sample(dataset: Any) -> list[Code]:
    return [Code(dataset, ["__getitem__", "__getitems__", "collate_fn"])]


def decoded(dataset: Any, index: int) -> Any:
    """Return the image's pixels, in OpenCV's order of channels."""
    return dataset.img_cache[index] if dataset.cache_ram else dataset.imread(dataset.samples[index][0])


def _changes_nothing(normalise: Any) -> bool:
    return bool((torch.as_tensor(normalise.mean) == 0).all() and (torch.as_tensor(normalise.std) == 1).all())


def steps_of(dataset: Any) -> Steps | None:
    """Return the transforms, if they are torchvision's own and work on bytes as they do on floats."""
    from torchvision import transforms  # it takes a second, and only classification needs it

    whole = dataset.torch_transforms
    kinds = [type(step) for step in whole.transforms] if type(whole) is transforms.Compose else []
    is_stock = all(origin.home(kind) in _KNOWN for kind in kinds)
    if dataset.cache_disk or not is_stock or transforms.ToTensor not in kinds[:-1] or transforms.Lambda in kinds:
        return None
    place = kinds.index(transforms.ToTensor)
    normalise, *later = whole.transforms[place + 1 :]
    if type(normalise) is not transforms.Normalize or not _changes_nothing(normalise):
        return None
    only_erased = all(type(step) is transforms.RandomErasing and step.value == 0 for step in later)
    return Steps(whole.transforms[:place], later) if only_erased else None


def is_random_crop(step: Any) -> bool:
    return type(step).__name__ == "RandomResizedCrop" and step.interpolation.value == "bilinear"


def cropped(step: Any, picture: Any, place: tuple[int, ...]) -> Any:
    """Apply a random crop whose place has been drawn."""
    return type(step).forward(Overlay(step, get_params=lambda *args: place), picture)


def with_fast_shifts(step: Any, picture: Any, take: Any) -> Any:
    """Apply a transform. RandAugment and AutoAugment shift by whole pixels, so they need not interpolate for that."""
    if type(step).__name__ not in {"RandAugment", "AutoAugment"} or "_apply_op" not in type(step).forward.__globals__:
        return step(picture)
    plain = type(step).forward.__globals__["_apply_op"]

    def apply(image: Any, name: str, magnitude: float, interpolation: Any, fill: Any) -> Any:
        def done(mode: Any) -> Any:
            return plain(image, name, magnitude, interpolation=mode, fill=fill)

        if name not in _SHIFTS:
            return done(interpolation)
        return take(lambda: done(type(interpolation).NEAREST), lambda: done(interpolation))

    return with_globals(type(step).forward, _apply_op=apply)(step, picture)

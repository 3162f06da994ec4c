"""Where Ultralytics' datasets and transforms resample, warp and draw polygons."""

import inspect
from collections.abc import Callable
from typing import Any

from ultralytics.data import augment, utils
from ultralytics.data.dataset import YOLODataset
from ultralytics.utils import ops

from yolotune.training.compat.transforms import steps_of
from yolotune.training.seams import with_globals
from yolotune.training.usercode.dependencies import Code

_WARPS_TO_A_SIZE = "size" in inspect.signature(augment.RandomPerspective.apply_segments).parameters


def has_any(dataset: Any) -> bool:
    return isinstance(dataset, YOLODataset) and any(len(label.get("segments", ())) for label in dataset.labels)


def code_of(dataset: Any) -> list[Code]:
    return [
        Code(dataset, ["update_labels_info"]),
        Code(augment.RandomPerspective, ["apply_segments"]),
        Code(augment.Format, ["_format_segments"]),
    ]


def _steps(dataset: Any, kind: type, method: str) -> list[Any]:
    """Return the dataset's transforms of exactly this class, unless the method has been replaced on them."""
    return [step for step in steps_of(dataset.transforms) if type(step) is kind and method not in vars(step)]


def warps(dataset: Any) -> list[Any]:
    return _steps(dataset, augment.RandomPerspective, "apply_segments") if _WARPS_TO_A_SIZE else []


def formatters(dataset: Any) -> list[Any]:
    return _steps(dataset, augment.Format, "_format_segments")


def resampled(polygons: list[Any], points: int) -> Any:
    return ops.resample_segments(list(polygons), points)


def visible_box(polygon: Any, size: tuple[int, int]) -> Any:
    return ops.segment2box(polygon, *size)


def mask_of(shape: tuple[int, int], polygons: Any, color: int, ratio: int) -> Any:
    return utils.polygon2mask(shape, polygons, color, ratio)


def with_instances(dataset: Any, label: Any, resample: Callable[..., Any]) -> Any:
    """Run Ultralytics' own `update_labels_info`, with this function to resample the polygons."""
    return with_globals(type(dataset).update_labels_info, resample_segments=resample)(dataset, label)


def with_masks(formatter: Any, draw: Callable[..., Any], *args: Any) -> Any:
    """Run Ultralytics' own `_format_segments`, with this function to draw each mask."""
    names = "polygons2masks", "polygons2masks_overlap"
    drawing = {name: with_globals(getattr(augment, name), polygon2mask=draw) for name in names}
    return with_globals(type(formatter)._format_segments, **drawing)(formatter, *args)

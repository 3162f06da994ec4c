"""Ultralytics' validation."""

import contextlib
import copy
import functools
import inspect
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from ultralytics.engine import validator as engine
from ultralytics.models.yolo.detect import DetectionValidator
from ultralytics.utils import metrics, nms, ops

from yolotune.training.compat import is_own, replaced, shadowed

to_corners, crop_mask, rotated_iou, mask_iou = ops.xywh2xyxy, ops.crop_mask, metrics.batch_probiou, metrics.mask_iou
_MATCHING = ("update_metrics", "_prepare_batch", "_prepare_pred", "_process_batch", "match_predictions")
_STOCK_NMS = nms.non_max_suppression

_FOUND = math.log(0.001)  # as a logit: the least score that validation keeps
_SPACING = 4  # cells between made-up boxes. At 640 px that gives 525, of which NMS keeps up to 300.


def _raise_some_scores(branch: Any, inputs: Any, logits: Any) -> None:
    if logits.ndim == 4 and logits.amax() < _FOUND:
        logits[:, 0, ::_SPACING, ::_SPACING] = _FOUND / 2


@contextlib.contextmanager
def finding_boxes(trainer: Any) -> Iterator[None]:
    """A head that has not learned yet finds nothing, and so would spare validation its NMS and its matching."""
    layers = getattr(trainer.ema and trainer.ema.ema, "model", None)
    head = layers[-1] if hasattr(layers, "__getitem__") and layers is not None else None
    with contextlib.ExitStack() as hooks:
        for name in ("cv3", "one2one_cv3"):
            for branch in getattr(head, name, None) or ():
                hooks.callback(branch.register_forward_hook(_raise_some_scores).remove)
        yield


def why_not_batched(trainer: Any) -> str | None:
    if trainer.args.task not in {"detect", "segment", "pose", "obb"}:
        return f"the validation of the task {trainer.args.task} has no boxes to suppress or match."
    return None if is_own(nms.non_max_suppression) else "NMS has been replaced by code of yours."


@dataclass(frozen=True)
class NmsCall:
    arguments: dict[str, Any]
    """By name, with the defaults."""

    @classmethod
    def of(cls, *args: Any, **options: Any) -> "NmsCall":
        (bound := inspect.signature(_STOCK_NMS).bind(*args, **options)).apply_defaults()
        return cls(bound.arguments)

    def plain(self) -> Any:
        return _STOCK_NMS(**self.arguments)

    @property
    def prediction(self) -> Any:
        given = self.arguments["prediction"]
        return given[0] if isinstance(given, list | tuple) else given

    @property
    def is_end_to_end(self) -> bool:
        return bool(self.arguments["end2end"] or self.prediction.shape[-1] == 6)

    @property
    def is_as_in_validation(self) -> bool:
        given = self.arguments
        return given["multi_label"] and given["classes"] is None and not (given.get("labels") or given["return_idxs"])


@functools.cache
def end_to_end_type(given: Any) -> Any:
    """Newer releases widen half precision, and older ones keep it."""
    return _STOCK_NMS(torch.ones(1, 1, 6, dtype=given), end2end=True)[0].dtype


def nms_by(ours: Callable[[NmsCall], Any]) -> contextlib.AbstractContextManager[None]:
    def suppress(*args: Any, **options: Any) -> Any:
        call = NmsCall.of(*args, **options)
        return ours(call) if call.is_as_in_validation else call.plain()

    return (
        replaced(nms, "non_max_suppression", suppress) if is_own(nms.non_max_suppression) else contextlib.nullcontext()
    )


def timers_not_waiting() -> contextlib.AbstractContextManager[None]:
    """They would wait for the device eight times a batch, for figures that training does not print."""
    return replaced(engine, "Profile", lambda *args, **options: ops.Profile())


def makes_small_masks(validator: Any) -> bool:
    return getattr(validator, "process", None) is ops.process_mask and is_own(ops.process_mask)


def can_match_on_the_host(validator: Any) -> bool:
    """Saved predictions and their pictures need the masks, and a user's own code may need the device."""
    args = validator.args
    own = isinstance(validator, DetectionValidator) and all(is_own(getattr(validator, name)) for name in _MATCHING)
    return own and not (args.save_json or args.save_txt or args.visualize)


@contextlib.contextmanager
def matching_on_the_host(validator: Any, mask_overlaps: list[Any] | None) -> Iterator[None]:
    """Inside, `update_metrics` takes tensors on the host. Masks are matched by the overlaps given, image by image."""
    overlaps = iter(mask_overlaps or ())

    def with_masks(predicted: Any, labels: Any) -> Any:
        boxes, overlap = DetectionValidator._process_batch(validator, predicted, labels), next(overlaps)
        if not overlap.numel():
            return boxes | {"tp_m": np.zeros_like(boxes["tp"])}
        return boxes | {"tp_m": validator.match_predictions(predicted["cls"], labels["cls"], overlap).numpy()}

    changes = {"device": torch.device("cpu"), "iouv": validator.iouv.cpu()}
    if mask_overlaps is not None:
        changes["_prepare_batch"] = functools.partial(DetectionValidator._prepare_batch, validator)
        changes["_process_batch"] = with_masks
    with contextlib.ExitStack() as held:
        for name, value in changes.items():
            held.enter_context(shadowed(validator, name, value))
        yield


def spare_validator(trainer: Any) -> Any:
    """Ready for `update_metrics`, with results of its own."""
    spare = copy.copy(trainer.validator)
    spare.args, spare.metrics = copy.copy(spare.args), copy.deepcopy(spare.metrics)
    spare.device, spare.data, spare.training, spare.args.plots = trainer.device, trainer.data, True, False
    spare.init_metrics(SimpleNamespace(names=trainer.data["names"]))
    return spare


def labels_of(validator: Any, batch: Any) -> list[Any]:
    return [validator._prepare_batch(image, batch) for image in range(len(batch["img"]))]

"""Access to Ultralytics' validation: its NMS, its matching and its callbacks."""

import contextlib
import copy
import functools
import inspect
import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from ultralytics.models.yolo.detect import DetectionValidator
from ultralytics.models.yolo.segment import val as segment
from ultralytics.nn.modules.conv import Conv, DWConv
from ultralytics.utils import nms, ops

from yolotune.training.seams import Overlay, replaced, shadowed, with_globals
from yolotune.training.usercode.dependencies import Code, Dependencies

EVENTS = ("on_val_start", "on_val_batch_start", "on_val_batch_end", "on_val_end")
_MATCHING = ("update_metrics", "_prepare_batch", "_prepare_pred", "_process_batch", "match_predictions")

_FOUND = math.log(0.001)  # as a logit: the least score that validation keeps


def _raise_some_scores(branch: Any, inputs: Any, logits: Any) -> None:
    if logits.ndim == 4 and logits.amax() < _FOUND:
        logits[:, 0] = _FOUND / 2  # a box for each anchor: 8,400 at 640 px, as a trained model may give


@contextlib.contextmanager
def finding_boxes(trainer: Any) -> Iterator[None]:
    """Raise some scores inside the block. An untrained head finds no boxes, so NMS and matching would cost nothing."""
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
    return None


def code_of_nms() -> list[Code]:
    """Return the code of NMS and its caller. A user's validator is free to do anything around these."""
    return [Code(nms, ["non_max_suppression"]), Code(DetectionValidator, ["postprocess"], alone=True)]


def to_corners(boxes: Any) -> Any:
    return nms.xywh2xyxy(boxes)


def rotated_iou(first: Any, second: Any) -> Any:
    return nms.batch_probiou(first, second)


def crop_mask(masks: Any, boxes: Any) -> Any:
    return ops.crop_mask(masks, boxes)


def mask_iou(first: Any, second: Any) -> Any:
    return segment.mask_iou(first, second)


@dataclass(frozen=True)
class NmsCall:
    arguments: dict[str, Any]
    """The arguments by name, including the defaults."""

    @classmethod
    def of(cls, *args: Any, **options: Any) -> "NmsCall":
        (bound := inspect.signature(nms.non_max_suppression).bind(*args, **options)).apply_defaults()
        return cls(bound.arguments)

    def plain(self) -> Any:
        return nms.non_max_suppression(**self.arguments)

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
    """Return the dtype of end-to-end NMS output. Newer releases widen half precision, and older ones keep it."""
    return nms.non_max_suppression(torch.ones(1, 1, 6, dtype=given), end2end=True)[0].dtype


def postprocessed(validator: Any, plain: Any, predictions: Any, ours: Callable[[NmsCall], Any]) -> Any:
    """Run the validator's `plain` postprocessing with `ours` as its NMS. Other validators are not affected.

    A subclass reaches Ultralytics' method through `super()`, so it gets one more base class during the call.
    """

    def suppress(*args: Any, **options: Any) -> Any:
        call = NmsCall.of(*args, **options)
        return ours(call) if call.is_as_in_validation else call.plain()

    stock, kind = DetectionValidator.postprocess, validator.__class__
    with_ours = with_globals(stock, nms=Overlay(nms, non_max_suppression=suppress))
    if getattr(plain, "__func__", None) is stock:
        return with_ours(validator, predictions)
    if kind is DetectionValidator or not isinstance(validator, DetectionValidator):
        return plain(predictions)
    with replaced(validator, "__class__", _suppressing(kind)), shadowed(validator, "_yolotune_postprocess", with_ours):
        return plain(predictions)


class _Suppressing(DetectionValidator):  # type: ignore[misc]
    def postprocess(self, *args: Any, **options: Any) -> Any:
        return self._yolotune_postprocess(self, *args, **options)


@functools.cache
def _suppressing(kind: type) -> type:
    return type(kind.__name__, (kind, _Suppressing), {})


def makes_small_masks(validator: Any) -> bool:
    code = Dependencies(lambda: [Code(validator, ["postprocess"]), Code(ops, ["process_mask"])])
    return getattr(validator, "process", None) is ops.process_mask and not code.users_code()


@contextlib.contextmanager
def callbacks_called_once(validator: Any) -> Iterator[Callable[[], None]]:
    """Keep a retried validation from repeating callbacks. Call the yielded function before each attempt."""
    plain, done, now = validator.run_callbacks, Counter[str](), Counter[str]()

    def run_callbacks(event: str) -> None:
        now[event] += 1
        if now[event] > done[event]:
            done[event] += 1
            plain(event)

    with shadowed(validator, "run_callbacks", run_callbacks):
        yield now.clear


@contextlib.contextmanager
def each_batch_inside(validator: Any, block: Callable[[], contextlib.AbstractContextManager[None]]) -> Iterator[None]:
    """Run each batch, from its preprocessing to its metrics, inside a new `block`. Plots and callbacks stay outside."""
    preprocess, update_metrics = validator.preprocess, validator.update_metrics

    def begin(*args: Any, **options: Any) -> Any:
        batch.close()
        batch.enter_context(block())
        return preprocess(*args, **options)

    def end(*args: Any, **options: Any) -> Any:
        with batch:
            return update_metrics(*args, **options)

    with (
        contextlib.ExitStack() as batch,
        shadowed(validator, "preprocess", begin),
        shadowed(validator, "update_metrics", end),
    ):
        yield


def unreported_loss(trainer: Any) -> Any:
    """Return the loss of the validated model's one-to-many head, where only the one-to-one head's is reported."""
    criterion: Any = getattr(trainer.ema and trainer.ema.ema, "criterion", None)
    return criterion.one2many if type(criterion).__name__ == "E2ELoss" else None


def code_of_a_block() -> list[Code]:
    return [Code(Conv, ["forward"]), Code(torch.nn.Conv2d, ["forward"]), Code(torch.nn.BatchNorm2d, ["forward"])]


def has_its_own_network(trainer: Any) -> bool:
    return bool(trainer.args.compile or getattr(trainer.args, "quantize", None) == 8)


def _is_untouched(module: Any) -> bool:
    return not (module.training or module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))


def foldable_blocks(trainer: Any) -> list[Any]:
    """Return the validated model's blocks of a convolution, a BatchNorm and an activation that nothing else watches."""
    return [
        block
        for block in (trainer.ema.ema.modules() if trainer.ema else ())
        if type(block) in (Conv, DWConv)
        and (type(block.conv), type(getattr(block, "bn", None))) == (torch.nn.Conv2d, torch.nn.BatchNorm2d)
        and block.bn.running_var is not None
        and "forward" not in vars(block)
        and _is_untouched(block.conv)
        and _is_untouched(block.bn)
    ]


def can_match_on_the_host(validator: Any) -> bool:
    # Saving or drawing predictions needs the masks, and the user's own code may need the device.
    args = validator.args
    code = Dependencies(lambda: [Code(validator, _MATCHING)])
    return (
        isinstance(validator, DetectionValidator)
        and not code.users_code()
        and not (args.save_json or args.save_txt or args.visualize)
    )


@contextlib.contextmanager
def matching_on_the_host(validator: Any, mask_overlaps: list[Any] | None) -> Iterator[None]:
    """Make `update_metrics` take host tensors inside the block. Masks are matched by the given per-image overlaps."""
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
    """Return a copy of the validator that has its own metrics and is ready for `update_metrics`."""
    spare = copy.copy(trainer.validator)
    spare.args, spare.metrics = copy.copy(spare.args), copy.deepcopy(spare.metrics)
    spare.device, spare.data, spare.training, spare.args.plots = trainer.device, trainer.data, True, False
    spare.init_metrics(SimpleNamespace(names=trainer.data["names"]))
    return spare


def labels_of(validator: Any, batch: Any) -> list[Any]:
    return [validator._prepare_batch(image, batch) for image in range(len(batch["img"]))]

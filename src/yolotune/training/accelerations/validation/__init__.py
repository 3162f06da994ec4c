"""Validation whose images are decoded once, and which waits for the device a few times a batch."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch

from yolotune.domain.trial import Check
from yolotune.training import compare
from yolotune.training.accelerations import Accelerator, Unavailable, described
from yolotune.training.accelerations.image_cache import loads_the_same, packed
from yolotune.training.accelerations.validation import matching, nms, probe
from yolotune.training.compat import loaders, samples, shadowed, validation
from yolotune.training.switch import Switch
from yolotune.training.trainer import Plain


class Validation(Accelerator):
    counted = "validations"

    def __init__(self, trainer: Any) -> None:
        super().__init__(trainer)
        self._waits_cost = trainer.device.type != "cpu"

    @staticmethod
    def attach(dataset: Any, mode: str) -> Switch | None:
        with contextlib.suppress(Unavailable):  # the rest needs no pack
            return packed(dataset, "validation") if mode != "train" else None
        return None

    def unavailable(self) -> str | None:
        return validation.why_not_batched(self.trainer)

    def _or_plainly(self, ours: Plain, plain: Plain) -> Any:
        """Ours changes nothing, so a fault costs only this batch's time, even where ranks validate together."""
        if self.aside is None:
            try:
                return ours()
            except Exception as error:
                self.aside = described(error)
        return plain()

    def _suppressed(self, call: validation.NmsCall) -> Any:
        given = call.arguments
        if call.is_end_to_end:
            rows = nms.above_threshold(call.prediction, given["conf_thres"], given["max_det"])
            return [each.to(validation.end_to_end_type(each.dtype)) for each in rows]
        names = "conf_thres", "iou_thres", "agnostic", "max_det", "max_nms", "max_wh", "rotated"
        rules = nms.Rules(
            **{name: given[name] for name in names},
            classes=given["nc"] or call.prediction.shape[1] - 4,
            to_corners=validation.to_corners,
            rotated_iou=validation.rotated_iou,
        )
        return nms.suppressed(call.prediction, rules, together=self._waits_cost)

    def _update_metrics(self, validator: Any, plain: Plain, predictions: Any, batch: Any) -> None:
        fetch = functools.partial(matching.to_the_host, predictions, batch, validator.args.overlap_mask)
        if not (fetched := self._or_plainly(fetch, lambda: None)):
            plain(predictions, batch)
            return
        with validation.matching_on_the_host(validator, fetched.mask_overlaps):
            plain(fetched.predictions, fetched.batch)

    def _postprocess(self, validator: Any, plain: Plain, predictions: Any) -> Any:
        with contextlib.ExitStack() as ours:
            ours.enter_context(
                validation.nms_by(lambda call: self._or_plainly(lambda: self._suppressed(call), call.plain))
            )
            if "update_metrics" in vars(validator) and validation.makes_small_masks(validator):  # only ours takes them
                ours.enter_context(shadowed(validator, "process", matching.masks_of))
            return plain(predictions)

    @contextlib.contextmanager
    def _batched(self, validator: Any) -> Iterator[None]:
        with contextlib.ExitStack() as ours:
            stand_ins = {"postprocess": self._postprocess}
            if self._waits_cost and validation.can_match_on_the_host(validator):
                stand_ins["update_metrics"] = self._update_metrics  # type: ignore[assignment]
            for name, method in stand_ins.items():
                ours.enter_context(
                    shadowed(validator, name, functools.partial(method, validator, getattr(validator, name)))
                )
            yield

    def validate(self, plain: Plain) -> Any:
        trainer = self.trainer
        timed = trainer.epoch == trainer.start_epoch  # trackers log the first epoch's speeds
        with self._batched(trainer.validator), contextlib.nullcontext() if timed else validation.timers_not_waiting():
            return plain()

    def _suppresses_the_same(self) -> bool:
        rotated = self.trainer.args.task == "obb"
        boxes, options = probe.crowded_boxes(self.trainer.device, 1), {"nc": 2, "max_det": 100, "rotated": rotated}
        call = validation.NmsCall.of(boxes, 0.001, 0.7, multi_label=True, **options)
        return compare.identical(self._suppressed(call), call.plain())

    def _matches_the_same(self) -> bool:
        (batch,) = samples.batches(self.trainer.test_loader, 1, 2)
        plain, ours = (validation.spare_validator(self.trainer) for _ in range(2))
        batch = plain.preprocess(batch)
        guesses = [probe.near(labels) for labels in validation.labels_of(plain, batch)]
        with self._batched(ours):
            ours.update_metrics([dict(each) for each in guesses], batch)
        plain.update_metrics(guesses, batch)
        return compare.identical(ours.metrics.stats, plain.metrics.stats) and self._masks_the_same(plain)

    def _masks_the_same(self, validator: Any) -> bool:
        if not validation.makes_small_masks(validator):
            return True
        noise = probe.crowded_boxes(self.trainer.device, 0)[0, :4] - 55
        boxes = noise[:, :8].T + torch.tensor([20, 20, 60, 40], device=noise.device)
        given = noise[:, :384].reshape(4, 16, 24), noise[:, -8:].T, boxes
        return compare.identical(
            *(make(*given, shape=(64, 96)).bool() for make in (matching.masks_of, validator.process))
        )

    def own_check(self) -> Check:
        trainer = self.trainer
        if len(loaders.of(trainer)) > 1:  # on older releases, only rank 0 validates
            on_the_host = self._waits_cost and validation.can_match_on_the_host(trainer.validator)
            same = {
                "images": loads_the_same(trainer.test_loader),
                "boxes after NMS": self._suppresses_the_same(),
                "matches": not on_the_host or self._matches_the_same(),
            }
            if self.aside:
                return Check("", "differs", reason=self.aside)
            if wrong := ", ".join(name for name, equal in same.items() if not equal):
                return Check("", "differs", reason=f"its {wrong} differ from plain Ultralytics'.")
        return Check("", "equal", 0.0, 0.0)

"""Speeds up validation: it decodes each image once, suppresses fewer boxes, and seldom waits for the device."""

import contextlib
import functools
import random
from collections.abc import Iterator
from typing import Any

import torch

from yolotune.domain.trial import Check
from yolotune.training.accelerations import Accelerator, Unavailable, described
from yolotune.training.accelerations.checks import compare
from yolotune.training.accelerations.image_cache import (
    code_of_loading,
    free_disk_for_checkpoints,
    loads_the_same,
    packed,
)
from yolotune.training.accelerations.validation import made_up_boxes, matching, nms
from yolotune.training.accelerations.validation.unused_loss import UnusedLoss
from yolotune.training.compat import datasets, decoding, loaders, samples, transforms, validation
from yolotune.training.seams import shadowed
from yolotune.training.switch import Switch
from yolotune.training.trainer import Plain, is_trial
from yolotune.training.usercode.dependencies import Code, Dependencies


class Validation(Accelerator):
    counted = "validations"
    rehearsed = False

    def __init__(self, trainer: Any) -> None:
        super().__init__(trainer)
        self._waits_cost = trainer.device.type != "cpu"
        self._draws, self._unused_loss = random.Random(), UnusedLoss(trainer)
        self._loading = Dependencies(
            lambda: [code for each in loaders.of(trainer)[1:] for code in code_of_loading(each)]
        )

    def depends_on(self) -> list[Code]:
        return validation.code_of_nms()

    def after_callbacks(self, trainer: Any, event: str) -> None:
        self._review_loading()

    def _review_loading(self) -> None:
        """Stop using the pack if the user's code now loads the images. The rest of this acceleration stays on."""
        if self._loading.users_code() and (loading := decoding.loading_of(self.trainer.test_loader.dataset)):
            loading.switches.get("validation", Switch()).turn(False)

    @staticmethod
    def attach(dataset: Any, mode: str) -> Switch | None:
        with contextlib.suppress(Unavailable):  # the rest needs no pack
            return packed(dataset, "validation") if mode != "train" else None
        return None

    def unavailable(self) -> str | None:
        return validation.why_not_batched(self.trainer)

    def _or_plainly(self, ours: Plain, plain: Plain) -> Any:
        """Run `ours`, or `plain` if `ours` fails now or has failed before.

        `ours` changes no state, so only this batch is repeated. That is safe even when ranks validate together.
        """
        # A callback of this validation may have patched Ultralytics' NMS.
        self.fallback_reason = self.fallback_reason or self.dependencies.reason()
        if self.fallback_reason is None:
            try:
                return ours()
            except Exception as error:
                self.fallback_reason = described(error)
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
        # Ultralytics sorts rotated boxes unstably, so only the same call, image by image, breaks ties as it does.
        return nms.suppressed(call.prediction, rules, together=self._waits_cost and not rules.rotated)

    def _audited(self, call: validation.NmsCall) -> Any:
        """Run our NMS, and audit it when due. Audit one image only: Ultralytics' NMS stops after two seconds."""
        rows = self._suppressed(call)
        if self.audit.is_due():
            first = validation.NmsCall(call.arguments | {"prediction": call.prediction[:1].clone()})
            self.audit.require_same("boxes after NMS", compare.identical(rows[:1], first.plain()))
        return rows

    def _update_metrics(self, validator: Any, plain: Plain, predictions: Any, batch: Any) -> None:
        fetch = functools.partial(matching.to_the_host, predictions, batch, validator.args.overlap_mask)
        if not (fetched := self._or_plainly(fetch, lambda: None)):
            plain(predictions, batch)
            return
        with validation.matching_on_the_host(validator, fetched.mask_overlaps):
            plain(fetched.predictions, fetched.batch)

    def _postprocess(self, validator: Any, plain: Plain, predictions: Any, small_masks: bool) -> Any:
        def suppressed(call: validation.NmsCall) -> Any:
            return self._or_plainly(lambda: self._audited(call), call.plain)

        with shadowed(validator, "process", matching.masks_of) if small_masks else contextlib.nullcontext():
            return validation.postprocessed(validator, plain, predictions, suppressed)

    @contextlib.contextmanager
    def _batched(self, validator: Any) -> Iterator[None]:
        """Patch the validator to use our NMS and, where possible, to match on the host."""
        with contextlib.ExitStack() as ours:
            on_the_host = self._waits_cost and validation.can_match_on_the_host(validator)
            small_masks = on_the_host and validation.makes_small_masks(validator)  # only our matching takes them
            stand_ins: dict[str, Plain] = {"postprocess": functools.partial(self._postprocess, small_masks=small_masks)}
            if on_the_host:
                stand_ins["update_metrics"] = self._update_metrics
            for name, method in stand_ins.items():
                ours.enter_context(
                    shadowed(validator, name, functools.partial(method, validator, getattr(validator, name)))
                )
            yield

    def validate(self, trainer: Any, plain: Plain) -> Any:
        self._review_loading()
        if not is_trial(trainer):
            free_disk_for_checkpoints(trainer)
        with (
            self._batched(trainer.validator),
            validation.each_batch_inside(trainer.validator, self._unused_loss.skipped),
        ):
            return plain()

    def _suppresses_the_same(self) -> bool:
        rotated = self.trainer.args.task == "obb"
        boxes, options = (
            made_up_boxes.crowded_boxes(self.trainer.device, 1),
            {"nc": 2, "max_det": 100, "rotated": rotated},
        )
        call = validation.NmsCall.of(boxes, 0.001, 0.7, multi_label=True, **options)
        return compare.identical(self._suppressed(call), call.plain())

    def _matches_the_same(self) -> bool:
        (batch,) = samples.batches(self.trainer.test_loader, 1, 2)
        plain, ours = (validation.spare_validator(self.trainer) for _ in range(2))
        batch = plain.preprocess(batch)
        guesses = [made_up_boxes.near(labels) for labels in validation.labels_of(plain, batch)]
        with self._batched(ours):
            ours.update_metrics([dict(each) for each in guesses], batch)
        plain.update_metrics(guesses, batch)
        return compare.identical(ours.metrics.stats, plain.metrics.stats) and self._masks_the_same(plain)

    def _masks_the_same(self, validator: Any) -> bool:
        if not validation.makes_small_masks(validator):
            return True
        noise = made_up_boxes.crowded_boxes(self.trainer.device, 0)[0, :4] - 55
        boxes = noise[:, :8].T + torch.tensor([20, 20, 60, 40], device=noise.device)
        given = noise[:, :384].reshape(4, 16, 24), noise[:, -8:].T, boxes
        return compare.identical(
            *(make(*given, shape=(64, 96)).bool() for make in (matching.masks_of, validator.process))
        )

    def own_check(self) -> Check:
        trainer = self.trainer
        if len(loaders.of(trainer)) > 1:  # on older releases, only rank 0 validates
            samples_code = Dependencies(
                lambda: transforms.code_of_a_sample(datasets.innermost(trainer.test_loader.dataset))
            )
            on_the_host = self._waits_cost and validation.can_match_on_the_host(trainer.validator)
            same = {
                "images": bool(self._loading.users_code()) or loads_the_same(trainer.test_loader, self._draws),
                "boxes after NMS": self._suppresses_the_same(),
                "matches": not on_the_host or bool(samples_code.users_code()) or self._matches_the_same(),
            }
            if self.fallback_reason:
                return Check("", "differs", reason=self.fallback_reason)
            if wrong := ", ".join(name for name, equal in same.items() if not equal):
                return Check("", "differs", reason=f"its {wrong} differ from plain Ultralytics'.")
        return Check("", "equal", 0.0, 0.0)

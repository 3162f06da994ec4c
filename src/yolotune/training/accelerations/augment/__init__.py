"""Does mosaic, warp, HSV, flips and formatting on the training device.

Workers still run Ultralytics' transforms for the random draws and the labels, so those stay identical. For the pixels,
they only write down what to do, as a `Recipe`.
"""

import math
from pathlib import Path
from typing import Any

import torch

from yolotune.domain.trial import Check
from yolotune.training import device
from yolotune.training.accelerations import AS_PLANNED, Accelerator, Unavailable
from yolotune.training.accelerations.augment.batch import Unrendered
from yolotune.training.accelerations.augment.render import render_batch
from yolotune.training.accelerations.checks import compare
from yolotune.training.accelerations.state import workspace
from yolotune.training.compat import datasets, decoding, loaders, samples, state, transforms, whole_batches
from yolotune.training.compat.pixel_recipe import FORMAT, Recipe
from yolotune.training.switch import Switch
from yolotune.training.trainer import Plain
from yolotune.training.usercode.dependencies import Code, Dependencies

_CHECKED_BATCHES, _CHECKED_IMAGES = 2, 4
_NOTHING_LEFT = "a transform needs the finished image, which leaves nothing for the device."


class RecipeLoader:
    """The part that runs in the loader: it makes the dataset return recipes in place of pixels."""

    def __init__(self, dataset: Any) -> None:
        self._dataset, self._collate = dataset, dataset.collate_fn
        self._deferring = transforms.DeferredTransforms(dataset)
        self.switch = Switch()
        whole_batches.made_by(self, dataset)

    @property
    def pack_folder(self) -> Path | None:
        loading = decoding.loading_of(self._dataset)
        return loading.opened.pack.path.parent if loading else None

    def items(self, indices: list[int]) -> list[Any]:
        return self._deferring.items(indices) if self.switch.on else [self._dataset[index] for index in indices]

    def collate(self, items: list[Any]) -> Any:
        loaders.end_worker_with_its_trainer()
        images = [item["img"] for item in items]
        if all(
            isinstance(each, Recipe) and (each.last_step, each.shape) == (FORMAT, images[0].shape) for each in images
        ):
            nothing = torch.empty(0)
            batch = self._collate([item | {"img": nothing} for item in items])
            return batch | {"img": Unrendered(images, self.pack_folder)}
        plain = (transforms.plain_pixels(each) if isinstance(each, Recipe) else each for each in images)
        return self._collate([item | {"img": image} for item, image in zip(items, plain, strict=True)])


class Augment(Accelerator):
    changes_pixels, rehearsed = True, False

    def __init__(self, trainer: Any) -> None:
        super().__init__(trainer)
        self._copy_stream = device.CopyStream(trainer.device)

    @staticmethod
    def attach(dataset: Any, mode: str) -> Switch | None:
        if mode != "train":
            return None
        code = Dependencies(lambda: transforms.code_of_a_batch(dataset))
        if reason := transforms.why_not_deferred(dataset) or code.reason():
            raise Unavailable(reason)
        return RecipeLoader(dataset).switch

    @property
    def _in_the_loader(self) -> Any:
        return getattr(self.trainer.train_loader.collate_fn, "__self__", None)

    def depends_on(self) -> list[Code]:
        # The user's transforms are not listed: they still get Ultralytics' own pixels.
        return transforms.code_of_a_batch(datasets.innermost(self.trainer.train_loader.dataset))

    def unavailable(self) -> str | None:
        is_ours = datasets.gives_our_samples(self.trainer.train_loader)
        return None if is_ours else "the trainer builds its loader in its own way."

    def own_check(self) -> Check | None:
        """Build a few batches both ways, and compare their pixels, labels and random draws.

        If loading a sample runs the user's code, skip this and rely on the audits. The check would add calls to it.
        """
        loader, switch = self.trainer.train_loader, self._in_the_loader.switch
        if Dependencies(lambda: transforms.code_of_a_sample(datasets.innermost(loader.dataset))).users_code():
            return None
        with switch.turned(False), state.draws_undone() as plain_draws:
            plain = samples.batches(loader, _CHECKED_BATCHES, _CHECKED_IMAGES)
        with switch.turned(True), state.draws_undone() as our_draws:
            ours = samples.batches(loader, _CHECKED_BATCHES, _CHECKED_IMAGES)
        if not any(isinstance(batch["img"], Unrendered) for batch in ours):
            raise Unavailable(_NOTHING_LEFT)
        images = [self._rendered(batch.pop("img")).cpu() for batch in ours]
        pixels = compare.pixels(images, [batch.pop("img") for batch in plain])
        if not compare.identical([ours, our_draws], [plain, plain_draws]):
            return Check("", "differs", reason="its labels or random draws differ from plain Ultralytics'.")
        return pixels

    def _rendered(self, images: Any) -> Any:
        if not isinstance(images, Unrendered):
            return images
        *buffers, numbers = self._copy_stream.sent(images.flat, images.of_the_pack(), torch.as_tensor(images.numbers))
        rendered = torch.empty(images.shape, dtype=torch.uint8, device=self.trainer.device)
        with workspace.lent(self.trainer):
            return render_batch(images.drawings, buffers, numbers, rendered)

    def preprocess_batch(self, trainer: Any, plain: Plain, batch: Any) -> Any:
        if isinstance(batch["img"], Unrendered) and batch["img"].has_been_read:  # and maybe changed in place
            batch = self.plain_batch(batch)
        images, rendered = batch["img"], self._rendered(batch["img"])
        self.fallback_reason = None if isinstance(images, Unrendered) else AS_PLANNED
        if self.fallback_reason is None and self.audit.is_due():
            count = min(len(images), _CHECKED_IMAGES)
            check = compare.pixels([rendered[:count].cpu()], [images.plain_pixels(count)])
            self.audit.judge("pixels", (check.deviation or 0.0) if check.passed else math.inf, compare.PIXELS_OFF)
        return plain(batch | {"img": rendered})

    def plain_batch(self, batch: Any) -> Any:
        unrendered = isinstance(batch, dict) and isinstance(batch.get("img"), Unrendered)
        return batch | {"img": batch["img"].plain} if unrendered else batch

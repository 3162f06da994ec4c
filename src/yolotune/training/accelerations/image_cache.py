"""Caches decoded, resized images in a memory-mapped file (the pack) that workers, ranks and later runs share."""

import random
import threading
from typing import Any

from yolotune.domain.trial import Check
from yolotune.domain.units import MIB
from yolotune.knobs.costs.images import PACK_RAM_SHARE
from yolotune.store import packs
from yolotune.training.accelerations import Accelerator, Unavailable
from yolotune.training.accelerations.checks import compare
from yolotune.training.compat import datasets, decoding, loaders
from yolotune.training.switch import Switch
from yolotune.training.trainer import is_trial
from yolotune.training.usercode.dependencies import Code

_CHECKPOINT_BYTES = 8  # for each weight: the EMA and two moments in fp16, and some to spare
_SPARE_CHECKPOINTS, _LEAST_ROOM = 8, 256 * MIB  # enough for two epochs; by then the pack's space is free again


def packed(dataset: Any, user: str) -> Switch:
    """Make the dataset load through its pack, and return the switch for the acceleration named `user`."""
    if reason := decoding.why_not_packed(dataset):
        raise Unavailable(reason)
    try:
        return decoding.attached_to(dataset).switches.setdefault(user, Switch())
    except OSError as error:
        raise Unavailable(f"its file cannot be opened ({error}). YOLOTUNE_CACHE names another folder.") from None


def _loadings(trainer: Any) -> list[decoding.Packed]:
    return [found for loader in loaders.of(trainer) if (found := decoding.loading_of(loader.dataset))]


def code_of_loading(loader: Any) -> list[Code]:
    dataset = datasets.innermost(loader.dataset)
    return decoding.code_of_loading(dataset)


def loads_the_same(loader: Any, draws: random.Random) -> bool:
    """Return whether a random image, and the mosaic buffer after it, are the same from the pack as from its file.

    If not, the pack is deleted, so that no later run uses it.
    """
    if not (loading := decoding.loading_of(loader.dataset)):
        return True
    same = compare.identical(*loading.both_ways(draws.randrange(len(datasets.innermost(loader.dataset)))))
    if not same:
        loading.opened.give_up()
    return same


def free_disk_for_checkpoints(trainer: Any) -> None:
    """If the run's disk is nearly full, delete idle packs, and then the run's own if that is not enough."""
    checkpoint = _CHECKPOINT_BYTES * sum(weight.numel() for weight in trainer.model.parameters())
    loadings = _loadings(trainer)
    for opened in (each.opened for each in loadings if each.opened.is_given_up.on):
        opened.pack.close()  # no batch that refers to it is queued any more
    if packs.still_short_after_eviction(max(_LEAST_ROOM, _SPARE_CHECKPOINTS * checkpoint), trainer.save_dir):
        for each in loadings:
            each.opened.give_up()
            if not hasattr(trainer.train_loader.dataset, "__getitems__"):  # `augment` sends offsets into the file
                each.opened.pack.close()


class ImageCache(Accelerator):
    rehearsed = _holds_any = False

    def __init__(self, trainer: Any) -> None:
        super().__init__(trainer)
        self._draws = random.Random()

    @staticmethod
    def attach(dataset: Any, mode: str) -> Switch | None:
        is_cropped_once = mode != "train" and datasets.is_of_classes(dataset)  # by `classification`
        return None if is_cropped_once else packed(dataset, "image_cache")

    def depends_on(self) -> list[Code]:
        return [code for loader in loaders.of(self.trainer) for code in code_of_loading(loader)]

    def own_check(self) -> Check | None:
        for loader in loaders.of(self.trainer):
            self.audit.require_same("images", loads_the_same(loader, self._draws))
        return self.audit.worst

    def install(self) -> None:
        loading = decoding.loading_of(self.trainer.train_loader.dataset)
        if loading and not (loading.opened.is_read_ahead or is_trial(self.trainer)):  # a trial reads few images
            loading.opened.is_read_ahead = True
            most = PACK_RAM_SHARE * loading.opened.ram
            threading.Thread(target=loading.opened.pack.read_ahead, args=(most,), daemon=True).start()

    def before_callbacks(self, trainer: Any, event: str) -> None:
        if event == "on_train_epoch_end" and not is_trial(trainer):
            free_disk_for_checkpoints(trainer)

    def after_callbacks(self, trainer: Any, event: str) -> None:
        if event != "on_train_batch_end":
            return
        if not (loading := decoding.loading_of(trainer.train_loader.dataset)):
            self.fallback_reason = "the loader reads a dataset of your own."
            return
        self._holds_any = self._holds_any or bool(loading.opened.checked.values.any())
        self.fallback_reason = None if self._holds_any else "its file has no room, or the images have .npy files."
        if loading.opened.is_given_up.on:
            self.fallback_reason = "the checkpoints need its disk."
        elif self.audit.is_due():
            self.audit.require_same("images", loads_the_same(self.trainer.train_loader, self._draws))

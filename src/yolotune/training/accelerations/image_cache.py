"""Decoded, resized images in one memory-mapped file, which workers, ranks and later runs share."""

import threading
from typing import Any

from yolotune.cost.images import PACK_RAM_SHARE
from yolotune.domain.trial import Check
from yolotune.training import compare, workspace
from yolotune.training.accelerations import Accelerator, Unavailable
from yolotune.training.compat import decoding, loaders
from yolotune.training.switch import Switch

_CHECKED_IMAGES = 2


def packed(dataset: Any, user: str) -> Switch:
    if reason := decoding.why_not_packed(dataset):
        raise Unavailable(reason)
    try:
        return decoding.PackedLoading.attached_to(dataset).switches.setdefault(user, Switch())
    except OSError as error:
        raise Unavailable(f"its file cannot be opened ({error}). YOLOTUNE_CACHE names another folder.") from None


def loads_the_same(loader: Any) -> bool:
    """Whether the first images, and the mosaic buffer after them, are the same from the pack as from their files."""
    if not (loading := decoding.loading_of(loader.dataset)):
        return True
    return all(compare.identical(*loading.both_ways(index)) for index in range(len(loader.dataset))[:_CHECKED_IMAGES])


class ImageCache(Accelerator):
    _holds_any = False

    @staticmethod
    def attach(dataset: Any, mode: str) -> Switch | None:
        return packed(dataset, "image_cache")

    def own_check(self) -> Check:
        if all(map(loads_the_same, loaders.of(self.trainer))):
            return Check("", "equal", 0.0, 0.0)
        return Check("", "differs", reason="its images differ from plain Ultralytics'.")

    def install(self) -> None:
        loading = decoding.loading_of(self.trainer.train_loader.dataset)
        if loading and not (loading.opened.is_read_ahead or workspace.is_piece(self.trainer)):  # whose images are few
            loading.opened.is_read_ahead = True
            most = PACK_RAM_SHARE * loading.opened.ram
            threading.Thread(target=loading.opened.pack.read_ahead, args=(most,), daemon=True).start()

    def before_callbacks(self, event: str) -> None:
        loading = decoding.loading_of(self.trainer.train_loader.dataset)
        if loading and event == "on_train_batch_end" and not self._holds_any:
            self._holds_any = bool(loading.opened.checked.values.any())
            self.aside = None if self._holds_any else "its file has no room, or the images have .npy files."

"""Keeps a pack's images on the device, so that each is sent only once."""

import weakref
from pathlib import Path
from typing import Any, ClassVar

import torch

from yolotune.domain.units import MIB

_BLOCK = 128 * MIB
# Ultralytics empties torch's cache twice an epoch once half of the GPU is taken, which costs more than this gains.
_MOST_TAKEN = 0.45
_LEFT_FREE = 0.25  # of the GPU, for other jobs and for batches with more labels; a guess


def room_on(device: Any) -> int:
    """Return the bytes that images may take on the device. Call it after training and validation have both run."""
    if device.type != "cuda" or getattr(torch.cuda.get_device_properties(device), "is_integrated", False):
        return 0
    free, total = torch.cuda.mem_get_info(device)
    peak, now = torch.cuda.max_memory_reserved(device), torch.cuda.memory_reserved(device)
    return max(0, int(min(_MOST_TAKEN * total - peak, free - (peak - now) - _LEFT_FREE * total)))


class DeviceImageCache:
    _by_pack: ClassVar["weakref.WeakValueDictionary[Path | None, DeviceImageCache]"] = weakref.WeakValueDictionary()

    def __init__(self, pack_folder: Path, room: int) -> None:
        self.images: dict[int, Any] = {}
        """The images on the device, by their offsets in the pack."""
        self.has_room, self._room = room > 0, room
        self._unused: Any = torch.empty(0)
        self._folder, self._by_pack[pack_folder] = pack_folder, self

    @classmethod
    def of(cls, pack_folder: Path | None) -> "DeviceImageCache | None":
        return cls._by_pack.get(pack_folder)

    def keep(self, offset: int, image: Any) -> None:
        if offset in self.images or not self.has_room:
            return
        if len(self._unused) < image.numel():
            count = min(self._room, max(_BLOCK, image.numel()))
            self.has_room = count >= image.numel()
            if not self.has_room:
                return
            self._unused, self._room = image.new_empty(count), self._room - count
        place, self._unused = self._unused[: image.numel()], self._unused[image.numel() :]
        self.images[offset] = place.view(image.shape).copy_(image)

    def release(self) -> None:
        """Free the images. Queued batches still refer to this object, so dropping it would not free them."""
        self.images, self._unused, self.has_room = {}, torch.empty(0), False
        self._by_pack.pop(self._folder, None)

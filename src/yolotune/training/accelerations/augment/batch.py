"""Carries a batch of recipes, and the source pixels that they need, from a worker to the device."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.utils.data import get_worker_info

from yolotune.training.accelerations.augment.resident import DeviceImageCache
from yolotune.training.compat import transforms
from yolotune.training.compat.decoding import OpenPack
from yolotune.training.compat.pixel_recipe import Recipe, Tile


class Place(NamedTuple):
    """The location of a tile's image: in the pack if `packed`, and otherwise in a flat buffer of the batch."""

    packed: bool
    offset: int
    shape: tuple[int, ...]

    def view_of(self, flat: Any) -> Any:
        return flat[self.offset : self.offset + math.prod(self.shape)].reshape(self.shape)


class _FlatImages:
    """Images placed one after another in one buffer, so that a single copy moves them all."""

    def __init__(self) -> None:
        self._images: list[tuple[Place, Any]] = []
        self.size = 0

    def add(self, tile: Tile, whole: bool = False) -> Tile:
        image, corner = (tile.image, (tile.top, tile.left)) if whole else (tile.pixels, tile.shown[:2])
        self._images.append((place := Place(False, self.size, image.shape), image))
        self.size += image.size
        return Tile(place, *corner, tile.shown)

    def written_to(self, flat: Any) -> Any:
        memory = flat.numpy()
        for place, image in self._images:
            place.view_of(memory)[...] = image
        return flat


def _empty(count: int, pinned: bool = False) -> Any:
    if get_worker_info() and count:  # shared from the start, which saves a copy
        return torch.empty(0, dtype=torch.uint8).set_(torch.UntypedStorage._new_shared(count))
    if pinned:
        return torch.empty(count, dtype=torch.uint8, pin_memory=True)
    return torch.empty(0, dtype=torch.uint8).set_(torch.UntypedStorage(count))  # deterministic mode does not fill this


class Gathered(NamedTuple):
    """The pack's pixels that must be sent to the device. `tiles` locates them in `flat` by (image, tile) index."""

    flat: Any
    tiles: dict[tuple[int, int], Tile]
    resident: DeviceImageCache | None


class Unrendered:
    """A stand-in for `batch["img"]`. Code that uses it as a tensor gets Ultralytics' own pixels, made on demand."""

    def __init__(self, recipes: Sequence[Recipe], pack_folder: Path | None) -> None:
        flat_images = _FlatImages()

        def sent(tile: Tile) -> Tile:
            offset = getattr(tile.image, "offset", None)
            return (
                flat_images.add(tile) if offset is None else tile._replace(image=Place(True, offset, tile.image.shape))
            )

        self.recipes = [replace(recipe, tiles=[*map(sent, recipe.visible_tiles())]) for recipe in recipes]
        self.flat, self.pack_folder = flat_images.written_to(_empty(flat_images.size)), pack_folder
        height, width, channels = recipes[0].shape
        self.shape = torch.Size((len(recipes), channels, height, width))
        self._gathered: Gathered | None = None

    def __len__(self) -> int:
        return len(self.recipes)

    def _on_the_host(self, place: Place) -> Any:
        if not place.packed:
            return place.view_of(self.flat.numpy())
        assert self.pack_folder
        return OpenPack.by_folder[self.pack_folder].pack.image_at(place.offset, place.shape)

    def gathered(self, resident: DeviceImageCache | None, pinned: bool = False) -> Gathered:
        """Collect the pack's pixels that the device does not have yet.

        Take whole images while the device has room to keep them, and otherwise only the visible parts.
        """
        if self._gathered and self._gathered.resident is resident:
            return self._gathered
        flat_images, tiles, keep = _FlatImages(), {}, bool(resident and resident.has_room)
        whole: dict[int, Place] = {}
        for number, recipe in enumerate(self.recipes):
            for part, tile in enumerate(recipe.tiles):
                if not tile.image.packed or (resident and tile.image.offset in resident.images):
                    continue
                if tile.image.offset in whole:
                    tiles[number, part] = tile._replace(image=whole[tile.image.offset])
                    continue
                tiles[number, part] = flat_images.add(tile._replace(image=self._on_the_host(tile.image)), keep)
                whole |= {tile.image.offset: tiles[number, part].image} if keep else {}
        self._gathered = Gathered(flat_images.written_to(_empty(flat_images.size, pinned)), tiles, resident)
        return self._gathered

    def pin_memory(self) -> "Unrendered":
        """Pin the pixels and gather those from the pack. This runs in the loader's thread, not in the trainer's."""
        self.flat = self.flat.pin_memory()
        self.gathered(DeviceImageCache.of(self.pack_folder), pinned=True)
        return self

    def plain_pixels(self, count: int) -> Any:
        """Return the first `count` images as plain Ultralytics would make them."""

        def pixels(recipe: Recipe) -> Any:
            tiles = [tile._replace(image=self._on_the_host(tile.image)) for tile in recipe.tiles]
            return transforms.plain_pixels(replace(recipe, tiles=tiles))

        return torch.stack([pixels(recipe) for recipe in self.recipes[:count]])

    @functools.cached_property
    def plain(self) -> Any:
        return self.plain_pixels(len(self))

    def __getitem__(self, index: Any) -> Any:
        return self.plain[index]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(torch.Tensor, name):
            raise AttributeError(name)
        return getattr(self.plain, name)

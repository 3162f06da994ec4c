"""Carries a batch of recipes, and the source pixels that they need, from a worker to the device."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_map
from torch.utils.data import get_worker_info

from yolotune.training.accelerations.augment.drawing import drawings
from yolotune.training.compat import transforms
from yolotune.training.compat.open_pack import OpenPack
from yolotune.training.compat.pixel_recipe import Recipe, Tile

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift")
_OPERATORS = (
    *(side + name for name in _ARITHMETIC for side in ("", "r", "i")),
    *("eq", "ne", "lt", "le", "gt", "ge", "neg", "abs", "invert", "getitem", "setitem", "array"),
)


class Place(NamedTuple):
    """The location of a tile's image: in the pack if `packed`, and otherwise in a flat buffer of the batch."""

    packed: bool
    offset: int
    shape: tuple[int, ...]

    def view_of(self, flat: Any) -> Any:
        return flat[self.offset : self.offset + math.prod(self.shape)].reshape(self.shape)


def _flat(images: Sequence[Any], pinned: bool = False) -> Any:
    """Return the images one after another in one buffer, so that a single copy moves them all."""
    flat, start = _empty(sum(image.size for image in images), pinned), 0
    memory = flat.numpy()
    for image in images:
        memory[start : (start := start + image.size)].reshape(image.shape)[...] = image
    return flat


def _empty(count: int, pinned: bool = False) -> Any:
    if get_worker_info() and count:  # shared from the start, which saves a copy
        return torch.empty(0, dtype=torch.uint8).set_(torch.UntypedStorage._new_shared(count))
    if pinned:
        return torch.empty(count, dtype=torch.uint8, pin_memory=True)
    return torch.empty(0, dtype=torch.uint8).set_(torch.UntypedStorage(count))  # deterministic mode does not fill this


class Unrendered:
    """A stand-in for `batch["img"]`. Code that uses it as a tensor gets Ultralytics' own pixels, made on demand."""

    def __init__(self, recipes: Sequence[Recipe], pack_folder: Path | None) -> None:
        own: list[Any] = []
        end = 0

        def sent(tile: Tile) -> Tile:
            nonlocal end
            if (offset := getattr(tile.image, "offset", None)) is not None:
                return tile._replace(image=Place(True, offset, tile.image.shape))
            own.append(pixels := tile.pixels)
            end += pixels.size
            return Tile(Place(False, end - pixels.size, pixels.shape), *tile.shown[:2], tile.shown)

        self.recipes = [replace(recipe, tiles=[*map(sent, recipe.visible_tiles())]) for recipe in recipes]
        self.flat, self.pack_folder = _flat(own), pack_folder
        self.drawings, self.numbers = drawings(self.recipes)
        height, width, channels = recipes[0].shape
        self.shape = torch.Size((len(recipes), channels, height, width))
        self._of_the_pack: Any = None

    def __len__(self) -> int:
        return len(self.recipes)

    def _on_the_host(self, place: Place) -> Any:
        if not place.packed:
            return place.view_of(self.flat.numpy())
        assert self.pack_folder
        return OpenPack.by_folder[self.pack_folder].pack.image_at(place.offset, place.shape)

    def of_the_pack(self, pinned: bool = False) -> Any:
        """Return the visible pixels of the tiles that are in the pack, as one buffer."""
        if self._of_the_pack is None:
            tiles = (tile for recipe in self.recipes for tile in recipe.tiles if tile.image.packed)
            self._of_the_pack = _flat([t._replace(image=self._on_the_host(t.image)).pixels for t in tiles], pinned)
        return self._of_the_pack

    def pin_memory(self) -> "Unrendered":
        """Pin the pixels and gather those from the pack. This runs in the loader's thread, not in the trainer's."""
        self.flat, self.numbers = self.flat.pin_memory(), torch.as_tensor(self.numbers).pin_memory()
        self.of_the_pack(pinned=True)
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

    @property
    def has_been_read(self) -> bool:
        return "plain" in vars(self)

    def _as_a_tensor(self, method: str, *args: Any, **options: Any) -> Any:
        return getattr(self.plain, method)(*args, **options)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, options = tree_map(lambda each: each.plain if isinstance(each, cls) else each, (args, kwargs or {}))
        return function(*args, **options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(torch.Tensor, name):
            raise AttributeError(name)
        return getattr(self.plain, name)


for _name in _OPERATORS:  # Python looks for these on the class, and never asks `__getattr__`
    setattr(Unrendered, f"__{_name}__", functools.partialmethod(Unrendered._as_a_tensor, f"__{_name}__"))

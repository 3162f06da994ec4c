"""Runs a dataset's transforms for their random draws and labels, but only records what they would do to the pixels."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from ultralytics.data import augment, base

from yolotune.training.compat import decoding
from yolotune.training.compat.pixel_recipe import FLIP, FORMAT, GREY, RECOLOUR, WARP, Box, Recipe, Tile
from yolotune.training.seams import Overlay, replaced, shadowed, with_globals
from yolotune.training.usercode.dependencies import Code, Dependencies
from yolotune.training.usercode.origin import is_upstream

_METHODS = ("__init__", "__call__", "get_params", "apply_image", "apply_instances")
_AS_DRAWN = Overlay(np, random=Overlay(np.random, uniform=lambda *bounds: np.ones(3)))


def why_not_deferred(dataset: Any) -> str | None:
    if not isinstance(dataset, base.BaseDataset):
        return f"{type(dataset).__name__} augments in its own way."
    if "apply_image" not in vars(augment.RandomPerspective):
        return "this Ultralytics release does not keep pixels apart from labels. A newer one does."
    return None


def code_of_a_batch(dataset: Any) -> list[Code]:
    """Return the code that deferred augmentation skips or replaces, whatever the transforms are."""
    return [Code(dataset, ["__getitem__", "__getitems__"], alone=True), Code(dataset, ["collate_fn"])]


def code_of_a_sample(dataset: Any) -> list[Code]:
    """Return all the code that runs when an item is fetched."""
    steps = steps_of(getattr(dataset, "transforms", None))
    return [Code(dataset, ["__getitem__", "__getitems__", "collate_fn"]), *(Code(step, ["__call__"]) for step in steps)]


def plain_pixels(recipe: Recipe) -> Any:
    """Compute, in new memory, exactly the pixels that Ultralytics would have at this point."""
    image = np.full((*recipe.canvas, recipe.shape[2]), GREY, np.uint8)
    for tile in recipe.tiles:
        image[tile.shown.slices()] = tile.pixels
    labels = {"img": image}
    if recipe.matrix is not None:
        warp = augment.RandomPerspective(perspective=recipe.perspective)
        labels = warp.apply_image(labels, {"M": recipe.matrix, "size": recipe.shape[1::-1]})
    if recipe.gains is not None:
        recolour = with_globals(augment.RandomHSV.apply_image, np=_AS_DRAWN)  # the gains have been drawn
        labels = recolour(augment.RandomHSV(*recipe.gains), labels)
    image = labels["img"][tuple(slice(None, None, -1 if back else 1) for back in _reversals(recipe))]
    return torch.from_numpy(image.transpose(2, 0, 1).copy()) if recipe.last_step == FORMAT else image.copy()


def _reversals(recipe: Recipe) -> tuple[bool, bool, bool]:
    return recipe.upside_down, recipe.mirrored, recipe.to_rgb


def _with_pixels(labels: Any) -> Any:
    if isinstance(labels, dict) and isinstance(labels.get("img"), Recipe):
        labels["img"] = plain_pixels(labels["img"])
    return labels


def _recipe_for(labels: Any, step: int) -> Recipe:
    """Return the image's recipe if it can take this step, or else a new recipe that starts from the pixels."""
    image = labels["img"]
    if not (isinstance(image, Recipe) and (image.last_step < step or image.last_step == step == FLIP)):
        labels["img"] = Recipe.of(_with_pixels(labels)["img"])
    recipe: Recipe = labels["img"]
    recipe.last_step = step
    return recipe


def _mosaic(mosaic: Any, labels: Any, params: Any) -> Any:
    side, channels = 2 * mosaic.imgsz, _with_pixels(labels)["img"].shape[2]
    tiles = [
        Tile(part["labels_patch"]["img"], part["padh"], part["padw"], Box(*map(part.get, ("y1a", "x1a", "y2a", "x2a"))))
        for part in params["layout"]
    ]
    labels["img"] = Recipe(tiles, (side, side), (side, side, channels))
    return labels


def _warp(warp: Any, labels: Any, params: Any) -> Any:
    recipe, (width, height) = _recipe_for(labels, WARP), params["size"]
    recipe.matrix, recipe.perspective = params["M"], bool(warp.perspective)
    recipe.shape, labels["resized_shape"] = (height, width, recipe.shape[2]), (height, width)
    return labels


def _recolour(hsv: Any, labels: Any, params: Any) -> Any:
    limits = hsv.hgain, hsv.sgain, hsv.vgain
    if labels["img"].shape[2] == 3 and any(limits):
        _recipe_for(labels, RECOLOUR).gains = limits * np.random.uniform(-1, 1, 3)
    return labels


def _flip(flip: Any, labels: Any, params: Any) -> Any:
    if params["flip"]:
        recipe = _recipe_for(labels, FLIP)
        recipe.upside_down ^= params["direction"] == "vertical"
        recipe.mirrored ^= params["direction"] == "horizontal"
    return labels


def _format(formatting: Any, labels: Any, params: Any) -> Any:
    recipe = _recipe_for(labels, FORMAT)
    # Find the channel order that Ultralytics draws, by formatting one pixel that holds the channel numbers.
    numbered = np.arange(recipe.shape[2], dtype=np.uint8).reshape(1, 1, -1)
    recipe.to_rgb = bool(type(formatting).apply_image(formatting, {"img": numbered}, params)["img"].numpy()[0, 0, 0])
    return labels


def _mix(mix: Any, labels: Any, params: Any) -> Any:
    """Apply MixUp, CutMix or CopyPaste to real pixels. It is called only for the samples that they change."""
    return type(mix).apply_image(mix, _with_pixels(labels), params)


_IN_PLACE_OF_APPLY_IMAGE: dict[Any, Callable[[Any, Any, Any], Any]] = {
    augment.Mosaic: _mosaic,
    augment.RandomPerspective: _warp,
    augment.RandomHSV: _recolour,
    augment.RandomFlip: _flip,
    augment.Format: _format,
} | {getattr(augment, name, None): _mix for name in ("MixUp", "CutMix", "CopyPaste")}


def steps_of(transform: Any) -> Iterator[Any]:
    if type(transform) is augment.Compose and is_upstream(type(transform).__call__):
        for part in transform.transforms:
            yield from steps_of(part)
    else:
        yield transform


def _is_bytes(labels: Any) -> bool:
    image = labels.get("img") if isinstance(labels, dict) else None
    return isinstance(image, Recipe) or (isinstance(image, np.ndarray) and (image.dtype, image.ndim) == (np.uint8, 3))


class DeferredTransforms:
    """Fetches a dataset's items with a `Recipe` in place of the image.

    A transform that needs pixels still gets them.
    """

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._albumentations_keeps_arrays = False
        self._code: dict[Any, Dependencies] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_code": {}}

    def _is_upstream(self, owner: Any, *methods: str) -> bool:
        if (key := (id(owner), methods)) not in self._code:
            self._code[key] = Dependencies(lambda: [Code(owner, methods)])
        return not self._code[key].users_code()

    def _is_known(self, step: Any) -> bool:
        known = type(step) in _IN_PLACE_OF_APPLY_IMAGE or type(step) is augment.Albumentations
        return known and getattr(step, "n", 4) == 4 and self._is_upstream(step, *_METHODS)

    def items(self, indices: list[int]) -> list[Any]:
        dataset = self._dataset
        steps = [(step, self._is_known(step)) for step in steps_of(dataset.transforms)]
        lend = all(known for _, known in steps) and self._is_upstream(dataset, "get_image_and_label")
        return [self._item(index, steps, lend) for index in indices]

    def _item(self, index: int, steps: list[tuple[Any, bool]], lend: bool) -> Any:
        lending = functools.partial(decoding.lending, self._dataset, lend)
        with lending():
            labels = self._dataset.get_image_and_label(index)
        for step, known in steps:
            if not (known and _is_bytes(labels)):
                labels = step(_with_pixels(labels))
                continue
            is_mosaic = type(step) is augment.Mosaic
            if not (is_mosaic or isinstance(labels["img"], Recipe)):
                labels["img"] = Recipe.of(labels["img"])  # so that nothing can write to a lent image
            if type(step) is augment.Albumentations:
                labels = self._through_albumentations(step, labels)
                continue
            noting = functools.partial(_IN_PLACE_OF_APPLY_IMAGE[type(step)], step)
            with shadowed(step, "apply_image", noting), lending() if is_mosaic else contextlib.nullcontext():
                labels = step(labels)
        return labels

    def _through_albumentations(self, step: Any, labels: Any) -> Any:
        """Run Albumentations on a blank array, and fill that only when one of its transforms chooses to run.

        This works only if Albumentations passes the same array on, which is first checked with real pixels.
        """
        if step.transform is None:
            return step(labels)
        recipe, parts = labels["img"], getattr(step.transform, "transforms", [None])
        if step.contains_spatial or not all(map(_asks_before_it_runs, parts)):
            return step(_with_pixels(labels))
        filled, ran = not self._albumentations_keeps_arrays, False
        array = labels["img"] = plain_pixels(recipe) if filled else np.empty(recipe.shape, np.uint8)

        def choosing(plain: Callable[..., bool], *args: Any, **options: Any) -> bool:
            nonlocal filled, ran
            if chosen := plain(*args, **options):
                if not filled:
                    array[...] = plain_pixels(recipe)
                filled = ran = True
            return chosen

        with contextlib.ExitStack() as watching:
            for part in parts:
                watching.enter_context(shadowed(part, "should_apply", functools.partial(choosing, part.should_apply)))
            labels = step(labels)
        if not ran and labels["img"] is array:
            labels["img"], self._albumentations_keeps_arrays = recipe, True
        return labels


def _asks_before_it_runs(part: Any) -> bool:
    return hasattr(part, "should_apply") and type(part).__call__.__module__.startswith("albumentations.")


def albumentations_of(dataset: Any) -> list[Any]:
    """Return the dataset's Albumentations transforms, at any depth, that have random generators of their own."""
    steps = steps_of(getattr(dataset, "transforms", None))
    found = [getattr(step, "transform", None) for step in steps if isinstance(step, augment.Albumentations)]
    for each in found:
        found += getattr(each, "transforms", ())
    return [each for each in found if hasattr(each, "random_generator") and hasattr(each, "py_random")]


@contextlib.contextmanager
def albumentations_rng_preserved(dataset: Any) -> Iterator[None]:
    """Keep Albumentations' own random generators from advancing inside the block."""
    steps = steps_of(getattr(dataset, "transforms", None))
    with contextlib.ExitStack() as copies:
        for step in (step for step in steps if isinstance(step, augment.Albumentations)):
            copies.enter_context(replaced(step, "transform", copy.deepcopy(getattr(step, "transform", None))))
        yield

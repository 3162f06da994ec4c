"""Turns recipes into images with torch's operators, rounding where OpenCV does."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
import torch

from yolotune.knobs.costs.images import RENDERED_PIXELS
from yolotune.training.compat.pixel_recipe import GREY, Box, Recipe
from yolotune.training.device import ready_to_send

_FIXED_POINT = 4096  # OpenCV computes hue and saturation in fixed point, with 12 fractional bits
_WARP_STEPS, _TERM_STEPS = 32, 1024  # steps per pixel in OpenCV's fixed-point warp: of a position, and of its terms


@functools.cache
def _warps_in_steps() -> bool:
    """Return whether OpenCV warps in fixed point. OpenCV 4 does, so a shift by 0.01 pixels changes nothing."""
    edge = np.tile(np.array([0, 255], np.uint8)[None, :, None], (8, 32, 3))
    return not cv2.warpAffine(edge, np.array([[1, 0, 0.01], [0, 1, 0]]), (64, 8))[4, 32, 0]


@functools.cache
def _added_before_truncating(width: int) -> Any:
    """Return, for each column, 0.5 if OpenCV rounds it when converting from HSV, or 0 if it truncates it.

    OpenCV's vectorised code truncates, and its code for the remaining columns rounds.
    """
    row = cv2.cvtColor(np.full((2, width, 3), (0, 100, 101), np.uint8), cv2.COLOR_HSV2BGR)[0]  # blue is 61.4
    other = cv2.cvtColor(np.full((2, width, 3), (0, 99, 101), np.uint8), cv2.COLOR_HSV2BGR)[0]  # and here 61.8
    return 0.5 * (other[:, 0] > row[:, 0])


def _frame(recipe: Recipe) -> Box:
    """Return the part of the canvas that the tiles cover, plus a grey border that stands for all the rest."""
    top, left, bottom, right = zip(*(tile.shown for tile in recipe.tiles), strict=True) if recipe.tiles else [(0,)] * 4
    return Box(min(top) - 1, min(left) - 1, max(bottom) + 1, max(right) + 1)


def _canvases(recipes: Sequence[Recipe], frames: Sequence[Box], device: Any) -> Any:
    height, width = (max(sides) for sides in zip(*(frame.shape for frame in frames), strict=True))
    canvases = torch.full((len(recipes), height, width, recipes[0].shape[2]), GREY, dtype=torch.uint8, device=device)
    for canvas, recipe, frame in zip(canvases, recipes, frames, strict=True):
        for tile in recipe.tiles:
            canvas[tile.shown.slices(frame.top, frame.left)] = tile.pixels
    return canvases.permute(0, 3, 1, 2).to(torch.float32, memory_format=torch.contiguous_format)


def _only_shifts(recipe: Recipe) -> bool:
    """Return whether the warp only shifts the image, by whole or half pixels."""
    return recipe.matrix is not None and not (2 * recipe.matrix % 1).any()


def _numbers(recipe: Recipe) -> list[float]:
    """Return the hue shift, the saturation and value gains, and three flags: recolour, convert to RGB, only shift."""
    gains = (0, 0, 0) if recipe.gains is None else recipe.gains
    hue, saturation, value = (1 + gain - 1 for gain in gains)  # rounded as in Ultralytics' sums
    return [math.floor(180 * hue), saturation, value, recipe.gains is not None, recipe.to_rgb, _only_shifts(recipe)]


def _terms(recipe: Recipe, frame: Box) -> Any:
    """Return the warp's terms for all columns, then all rows. A pixel's position in the frame is the sum of its two."""
    (height, width, _), (by_x, by_y, constant) = recipe.shape, recipe.to_canvas().T[..., None]
    columns = by_x * np.arange(width)[:: -1 if recipe.mirrored else 1]
    rows = by_y * np.arange(height)[:: -1 if recipe.upside_down else 1] + constant
    terms = np.hstack([columns, rows])
    if _warps_in_steps() and not recipe.perspective:
        terms = np.rint(terms * _TERM_STEPS) / _TERM_STEPS
    terms[:2] -= np.array([[frame.left], [frame.top]]) * terms[2]
    return terms.ravel()


def _warped(canvases: Any, terms: Any, width: int, perspective: bool) -> Any:
    terms = terms[:, : 2 + perspective].transpose(1, 2).contiguous()
    places = terms[:, None, :width] + terms[:, width:, None]
    if perspective:
        places = (places[..., :2] / places[..., 2:]).nan_to_num_(-1, -1, -1)
    if _warps_in_steps():
        places.mul_(_WARP_STEPS).add_(0.5).floor_().div_(_WARP_STEPS)
    for axis, side in enumerate((canvases.shape[3], canvases.shape[2])):
        places[..., axis].mul_(2 / (side - 1))
    return torch.nn.functional.grid_sample(canvases, places.sub_(1), padding_mode="border", align_corners=True)


def _ratio(part: Any, whole: Any, scale: int) -> Any:
    """Return `scale * part / whole`, rounded as in OpenCV's fixed-point division."""
    factor = whole.clamp(min=1).reciprocal_().mul_(scale * _FIXED_POINT).round_()
    return factor.mul_(part).div_(_FIXED_POINT).add_(0.5).floor_()


def _gained(levels: Any, gain: Any) -> Any:
    """Apply a gain to 0-255 levels and scale them to 0-1. Avoid `1 + gain`, where float32 would lose a small gain."""
    return (levels * gain).floor_().add_(levels).clamp_(0, 255).mul_(1 / 255)


def _recoloured(images: Any, gains: Sequence[Any], rounding: Any) -> Any:
    """Apply the HSV gains to BGR images. Hue runs from 0 to 180, so each sixth of the colour wheel is 30 wide."""
    (blue, green, red), (shift, saturation_gain, value_gain) = images.split(1, 1), gains
    value = images.amax(1, keepdim=True)
    span = value - images.amin(1, keepdim=True)
    unless_red = torch.where(value == green, (blue - red).add_(span, alpha=2), (red - green).add_(span, alpha=4))
    hue = _ratio(torch.where(value == red, green - blue, unless_red), span, 30).add_(shift).remainder_(180)
    saturation, value = _gained(_ratio(span, value, 255), saturation_gain), _gained(value, value_gain)
    peaks = torch.arange(120, -1, -60, dtype=torch.float32, device=images.device)[:, None, None]  # of blue, green, red
    from_peak = (hue - peaks).add_(90).remainder_(180).sub_(90).abs_()
    fading = from_peak.sub_(30).div_(30).clamp_(0, 1)
    return fading.mul_(saturation).neg_().add_(1).mul_(value).mul_(255).add_(rounding).floor_()


def _where(chosen: Sequence[bool], flags: Any, change: Any, images: Any) -> Any:
    """Apply `change` to the chosen images. `flags` is `chosen` on the device."""
    if not any(chosen):
        return images
    return change(images) if all(chosen) else torch.where(flags > 0, change(images), images)


def _rounded(images: Any, shifts_only: Sequence[bool], flags: Any) -> Any:
    """Round to whole levels. A half-pixel shift makes many exact ties, which sampling noise must not decide."""
    upwards = 0.125 * _warps_in_steps()
    return _where(shifts_only, flags, lambda x: (4 * x).round_().div_(4).add_(upwards), images).round_()


def _rendered(recipes: Sequence[Recipe], device: Any) -> Any:
    width, frames = recipes[0].shape[1], [_frame(recipe) for recipe in recipes]
    parts = (
        _added_before_truncating(width),
        np.ravel([*map(_numbers, recipes)]),
        np.ravel([*map(_terms, recipes, frames)]),
    )
    sent = ready_to_send(np.concatenate(parts), device).to(device, non_blocking=device.type == "cuda")
    rounding, numbers, terms = sent.split([len(part) for part in parts])
    *gains, recolour, reverse, shifted = numbers.view(len(recipes), -1, 1, 1).split(1, 1)
    perspective = any(recipe.perspective for recipe in recipes)
    images = _warped(_canvases(recipes, frames, device), terms.view(len(recipes), 3, -1), width, perspective)
    images = _rounded(images, [_only_shifts(recipe) for recipe in recipes], shifted)
    recoloured = [recipe.gains is not None for recipe in recipes]
    images = _where(recoloured, recolour, lambda x: _recoloured(x, gains, rounding), images).to(torch.uint8)
    return _where([recipe.to_rgb for recipe in recipes], reverse, lambda x: x.flip(1), images)


def render_batch(recipes: Sequence[Recipe], device: Any) -> Any:
    """Render recipes whose tiles are on the device. Return uint8 images, like Ultralytics' loader, without a sync."""
    count = max(1, RENDERED_PIXELS // math.prod(recipes[0].shape[:2]))
    parts = [_rendered(recipes[start : start + count], device) for start in range(0, len(recipes), count)]
    return torch.cat(parts) if parts[1:] else parts[0]

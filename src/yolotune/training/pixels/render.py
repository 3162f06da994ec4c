"""Turns recipes into images with torch's operators, rounding where OpenCV does."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
import torch

from yolotune.training.device import ready_to_send
from yolotune.training.pixels.recipe import GREY, Box, Recipe

_PIXELS_AT_ONCE = 16 * 640 * 640  # which takes up to 110 bytes each
_FIXED_POINT = 4096  # OpenCV turns bytes into hue and saturation with 12 binary places
_WARP_STEPS = 32  # in a pixel, where it warps in fixed point


@functools.cache
def _warps_in_steps() -> bool:
    """As OpenCV 4 does, which therefore cannot show a shift by a hundredth of a pixel."""
    edge = np.tile(np.array([0, 255], np.uint8)[None, :, None], (8, 32, 3))
    return not cv2.warpAffine(edge, np.array([[1, 0, 0.01], [0, 1, 0]]), (64, 8))[4, 32, 0]


@functools.cache
def _added_before_truncating(width: int) -> Any:
    """For each column. On the way back from HSV, OpenCV's vector code truncates, and its code for the rest rounds."""
    row = cv2.cvtColor(np.full((2, width, 3), (0, 100, 101), np.uint8), cv2.COLOR_HSV2BGR)[0]  # blue is 61.4
    other = cv2.cvtColor(np.full((2, width, 3), (0, 99, 101), np.uint8), cv2.COLOR_HSV2BGR)[0]  # and here 61.8
    return 0.5 * (other[:, 0] > row[:, 0])


def _frame(recipe: Recipe) -> Box:
    """The part of the canvas that its tiles cover, with a grey border that stands for all the rest."""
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
    """By whole or half pixels."""
    return recipe.matrix is not None and not (2 * recipe.matrix % 1).any()


def _numbers(recipe: Recipe, frame: Box) -> list[float]:
    """Nine of the matrix; the hue's shift, the gains of saturation and value; and three flags."""
    to_frame = np.array([[1, 0, -frame.left], [0, 1, -frame.top], [0, 0, 1]]) @ recipe.to_canvas()
    hue, saturation, value = (0, 0, 0) if recipe.gains is None else recipe.gains
    hue, saturation, value = (
        1 + gain - 1 for gain in (hue, saturation, value)
    )  # as far as Ultralytics' sums keep them
    flags = recipe.gains is not None, recipe.to_rgb, _only_shifts(recipe)
    return [*to_frame.ravel(), math.floor(180 * hue), saturation, value, *flags]


def _warped(canvases: Any, matrices: Any, height: int, width: int, perspective: bool) -> Any:
    """A matrix product would be rounded to TF32 where the job allows that."""
    x, y = (torch.arange(side, dtype=torch.float32, device=canvases.device) for side in (width, height))
    by_x, by_y, constant = matrices[:, None, None, : 2 + perspective].unbind(-1)
    places = torch.addcmul(constant, by_y, y[:, None, None]) + by_x * x[:, None]
    if perspective:
        places = (places[..., :2] / places[..., 2:]).nan_to_num_(-1, -1, -1)
    if _warps_in_steps():
        places.mul_(_WARP_STEPS).add_(0.5).floor_().div_(_WARP_STEPS)
    for axis, side in enumerate((canvases.shape[3], canvases.shape[2])):
        places[..., axis].mul_(2 / (side - 1))
    return torch.nn.functional.grid_sample(canvases, places.sub_(1), padding_mode="border", align_corners=True)


def _ratio(part: Any, whole: Any, scale: int) -> Any:
    factor = whole.clamp(min=1).reciprocal_().mul_(scale * _FIXED_POINT).round_()
    return factor.mul_(part).div_(_FIXED_POINT).add_(0.5).floor_()


def _gained(levels: Any, gain: Any) -> Any:
    """As a share of 255. The gain is not added to 1 first, where float32 would lose a small one."""
    return (levels * gain).floor_().add_(levels).clamp_(0, 255).mul_(1 / 255)


def _recoloured(images: Any, gains: Sequence[Any], rounding: Any) -> Any:
    """Hue runs from 0 to 180, so that each sixth of the colour wheel takes 30."""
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
    if not any(chosen):
        return images
    return change(images) if all(chosen) else torch.where(flags > 0, change(images), images)


def _rounded(images: Any, shifts_only: Sequence[bool], flags: Any) -> Any:
    """A shift by half a pixel puts many values exactly between two levels, where the grid's noise must not decide."""
    upwards = 0.125 * _warps_in_steps()
    return _where(shifts_only, flags, lambda x: (4 * x).round_().div_(4).add_(upwards), images).round_()


def _rendered(recipes: Sequence[Recipe], device: Any) -> Any:
    (height, width, _), frames = recipes[0].shape, [_frame(recipe) for recipe in recipes]
    host = np.concatenate([_added_before_truncating(width), *map(_numbers, recipes, frames)])
    sent = ready_to_send(host, device).to(device, non_blocking=device.type == "cuda")
    rounding, numbers = sent[:width], sent[width:].view(len(recipes), -1)
    *gains, recolour, reverse, shifted = numbers[:, 9:, None, None].split(1, 1)
    perspective = any(recipe.perspective for recipe in recipes)
    images = _warped(_canvases(recipes, frames, device), numbers[:, :9].view(-1, 3, 3), height, width, perspective)
    images = _rounded(images, [_only_shifts(recipe) for recipe in recipes], shifted)
    recoloured = [recipe.gains is not None for recipe in recipes]
    images = _where(recoloured, recolour, lambda x: _recoloured(x, gains, rounding), images).to(torch.uint8)
    return _where([recipe.to_rgb for recipe in recipes], reverse, lambda x: x.flip(1), images)


def render(recipes: Sequence[Recipe], device: Any) -> Any:
    """Their tiles are tensors on the device. Returns bytes, as Ultralytics' loader does, without a wait."""
    count = max(1, _PIXELS_AT_ONCE // math.prod(recipes[0].shape[:2]))
    parts = [_rendered(recipes[start : start + count], device) for start in range(0, len(recipes), count)]
    return torch.cat(parts) if parts[1:] else parts[0]

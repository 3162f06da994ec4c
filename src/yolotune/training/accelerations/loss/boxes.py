"""The loss terms for classes, boxes and the distances to their sides, and for a rotated box's angle."""

import math
from typing import Any

import torch
from torch.nn import functional

from yolotune.training.accelerations.loss.assign import Assignment
from yolotune.training.accelerations.loss.grid import Grid
from yolotune.training.accelerations.loss.labels import Rows
from yolotune.training.compat import losses

_SQUARENESS = 3  # as in Ultralytics: the angle loss fades over this distance from a square, in log aspect ratio


def decoded(branch: Any, points: Any, sides: Any, angles: Any) -> Any:
    """Return each point's predicted box, in grid cells."""
    more = () if angles is None else (angles[None],)
    return branch.bbox_decode(points, sides[None], *more)[0]


def in_pixels(branch: Any, predicted: dict[str, Any], grid: Grid) -> Any:
    """Return every anchor's predicted box, in pixels."""
    more = [predicted["angle"].transpose(1, 2)] if "angle" in predicted else []
    boxes = branch.bbox_decode(grid.points, predicted["boxes"].transpose(1, 2).contiguous(), *more)
    return torch.cat([boxes[..., :4] * grid.strides, boxes[..., 4:]], -1).float()


def in_cells(rows: Rows, grid: Grid, assigned: Assignment) -> Any:
    """Return each slot's true box, in grid cells."""
    boxes = rows.box[assigned.row]
    return torch.cat([boxes[:, :4] / grid.strides[assigned.anchor], boxes[:, 4:]], 1)


def _classes(branch: Any, scores: Any, rows: Rows, assigned: Assignment) -> Any:
    categories = torch.arange(scores.shape[1], device=scores.device)[:, None]
    is_its_class = rows.category[assigned.owner.clamp(min=0)][:, None] == categories
    wanted = is_its_class * assigned.weight.to(scores.dtype)[:, None]
    each = functional.binary_cross_entropy_with_logits(scores, wanted, reduction="none")
    weights = getattr(branch, "class_weights", None)
    return (each if weights is None else each * weights.view(-1, 1)).sum()


def _binned(logits: Any, distances: Any) -> Any:
    """Return the distribution focal loss (Li et al., 2020): cross-entropy with the two bins around each true distance.

    It avoids `gather`, whose deterministic backward pass waits for the GPU on some releases of torch.
    """
    bins = torch.arange(logits.shape[2], device=logits.device)
    shares = (1 - (bins - distances[..., None]).abs()).clamp(min=0)
    return -(logits.log_softmax(2) * shares).sum(2).mean(1)


def _angles(boxes: Any, true: Any) -> Any:
    apart = boxes[:, 4] - true[:, 4]
    log_aspect = ((true[:, 2] + 1e-9) / (true[:, 3] + 1e-9)).log()
    return (-((log_aspect / _SQUARENESS) ** 2)).exp() * (2 * (apart - (apart / math.pi).round() * math.pi)).sin() ** 2


def terms(branch: Any, predicted: dict[str, Any], rows: Rows, grid: Grid, assigned: Assignment) -> list[Any]:
    """Return the box, class and distance losses, and the angle loss for rotated boxes."""
    points, true = grid.points[assigned.anchor], in_cells(rows, grid, assigned)
    sides = assigned.at_slots(predicted["boxes"])
    boxes = decoded(branch, points, sides, assigned.at_slots(predicted["angle"]) if "angle" in predicted else None)
    true_sides = losses.distances(branch, points, true)
    if branch.use_dfl:
        of_sides = _binned(sides.unflatten(1, (4, -1)), true_sides)
    else:
        ours, theirs = (each * grid.strides[assigned.anchor] / grid.size for each in (sides, true_sides))
        of_sides = (ours - theirs).abs().mean(1)
    each = [
        1 - losses.box_overlap(branch)(boxes, true),
        of_sides,
        *([_angles(boxes, true)] if true.shape[1] > 4 else []),
    ]
    weight = assigned.weight[assigned.image, assigned.anchor]
    box, *others = (assigned.total(values.flatten() * weight) for values in each)
    all_weight = assigned.weight.sum().clamp(min=1)
    return [total / all_weight for total in (box, _classes(branch, predicted["scores"], rows, assigned), *others)]

"""The segmentation loss terms for all images at once, and the mask overlap that YOLO26 assigns anchors by."""

from typing import Any

import torch
from torch.nn import functional

from yolotune.training.accelerations.loss.assign import Assignment, Pairs, fit
from yolotune.training.accelerations.loss.grid import Grid
from yolotune.training.accelerations.loss.labels import MASK_ROWS, Rows

_LOOKED_AT = 3  # times `topk`: for how many of a label's anchors Ultralytics compares masks


def _resized(maps: Any, shape: Any) -> Any:
    return maps if maps.shape[1:] == shape else functional.interpolate(maps[None].float(), shape, mode="nearest")[0]


def _of_rows(branch: Any, masks: Any, rows: Rows) -> Any:
    """Return each row's true mask. With `overlap_mask`, an image has one map, where its nth label's pixels hold n."""
    if not branch.overlap:
        return masks[rows.source]
    number = torch.arange(1, len(rows.image) + 1, device=masks.device) - rows.first
    return masks[rows.image] == number[:, None, None]


def _drawn(coefficients: Any, prototypes: Any, rows: Rows) -> Any:
    """Return mask logits for each vector in `coefficients`. Every label row must have the same number of vectors."""
    shared = prototypes.flatten(2).index_select(0, rows.image[::MASK_ROWS])
    return (coefficients.reshape(len(shared), -1, shared.shape[1]) @ shared).view(-1, *prototypes.shape[2:])


def _within(boxes: Any, shape: Any) -> Any:
    y, x = (torch.arange(side, device=boxes.device, dtype=boxes.dtype) for side in shape)
    left, top, right, bottom = boxes.split(1, 1)
    return ((y >= top) & (y < bottom))[:, :, None] & ((x >= left) & (x < right))[:, None]


def overlaps(
    branch: Any,
    predicted: dict[str, Any],
    labels: dict[str, Any],
    rows: Rows,
    grid: Grid,
    pairs: Pairs,
    boxes: Any,
    scores: Any,
    of_boxes: Any,
) -> Any:
    """Return each pair's mean of box overlap and mask overlap. Mask overlap is 0 except for a label's best anchors."""
    assigner, prototypes, image = branch.assigner, predicted["proto"], rows.image[:, None]
    shape, fits = prototypes.shape[2:], pairs.spread(fit(assigner, scores, of_boxes) + assigner.eps)
    likeliest = fits.topk(min(_LOOKED_AT * assigner.topk, grid.anchors)).indices
    true = (_of_rows(branch, _resized(labels["masks"], shape), rows) > 0.5).flatten(1)[:, None]
    found = []
    for anchor in likeliest.split(assigner.topk, 1):  # in parts, to need no more memory than the loss does
        drawn = _drawn(predicted["mask_coefficient"].transpose(1, 2)[image, anchor], prototypes, rows) > 0
        drawn &= _within(boxes[image, anchor].view(-1, 4) * (shape[0] / grid.height), shape)
        drawn = drawn.view(*anchor.shape, -1)
        both, ours, theirs = (each.sum(2, dtype=torch.float32) for each in (drawn & true, drawn, true))
        found.append(both / (ours + theirs - both).clamp(min=1))
    of_masks = torch.zeros_like(fits).scatter_reduce_(1, likeliest, torch.cat(found, 1).to(fits.dtype), "amax")
    return (of_boxes + pairs.pick(of_masks)) / 2


def _semantic(branch: Any, logits: Any, labels: dict[str, Any], rows: Rows) -> Any:
    """Return the semantic loss. The target of a pixel is its class if an instance covers it, and no class otherwise."""
    masks = labels["masks"]
    if branch.overlap:
        covered = masks != 0
    else:
        is_its_image = labels["mask_images"] == torch.arange(len(logits), device=masks.device)[:, None]
        covered = (is_its_image.float() @ masks.flatten(1).float() != 0).view(-1, *masks.shape[1:])
    shown = _resized(torch.where(covered, labels["sem_masks"].long(), -1), logits.shape[2:])
    categories = torch.arange(logits.shape[1], device=masks.device)[:, None, None]
    return branch.bcedice_loss(logits, (shown[:, None] == categories).float())


def terms(
    branch: Any, predicted: dict[str, Any], labels: dict[str, Any], rows: Rows, assigned: Assignment
) -> list[Any]:
    """Return the instance mask loss and the semantic loss."""
    prototypes, shape, count = predicted["proto"], labels["masks"].shape[1:], assigned.filled.sum()
    if prototypes.shape[2:] != shape:
        prototypes = functional.interpolate(prototypes, shape, mode="bilinear", align_corners=False)
    logits = _drawn(assigned.at_slots(predicted["mask_coefficient"]), prototypes, rows)
    true = _of_rows(branch, labels["masks"], rows)[assigned.row].float()
    box, area = rows.extra[assigned.row].split([4, 1], 1)
    each = functional.binary_cross_entropy_with_logits(logits, true, reduction="none") * _within(box, shape)
    instances = assigned.total(each.mean((1, 2)) / torch.where(assigned.filled, area[:, 0], 1)) / count.clamp(min=1)
    if "semantic" not in predicted:
        return [instances, torch.zeros_like(instances)]
    return [instances, _semantic(branch, predicted["semantic"], labels, rows) * (count > 0)]

"""The pose loss terms, and the part that keypoints play in YOLO26's anchor assignment."""

from typing import Any

import torch
from torch.nn import functional

from yolotune.training.accelerations.loss import boxes
from yolotune.training.accelerations.loss.assign import Assignment, Pairs
from yolotune.training.accelerations.loss.grid import Grid
from yolotune.training.accelerations.loss.labels import Rows

_BODY = 0.53  # the share of a box's area by which Ultralytics, like xtcocotools, scales keypoint similarity
_LARGEST_ERROR = 100  # in predicted standard deviations


def on_fitting_levels(assigner: Any, inside: Any, rows: Rows, grid: Grid) -> Any:
    """Keep only the anchors whose stride suits the label's size, unless that leaves the label with none."""
    side = (rows.box[:, 2:] - rows.box[:, :2]).prod(1, keepdim=True).clamp(min=0).sqrt()
    strides, (fewest, most) = grid.strides[:, 0], assigner.level_range
    fine_enough = (side >= fewest * strides) | (strides == min(grid.level_strides))
    suited = inside & fine_enough & ((side <= most * strides) | (strides == max(grid.level_strides)))
    return torch.where(suited.any(1, keepdim=True), suited, inside)


def _true_keypoints(rows: Rows, row: Any) -> Any:
    return rows.extra[row].unflatten(1, (-1, 3))


def overlaps(branch: Any, predicted: dict[str, Any], rows: Rows, grid: Grid, pairs: Pairs, of_boxes: Any) -> Any:
    """Return each pair's COCO keypoint similarity. A label with no visible keypoint keeps its box overlap."""
    offsets = predicted["kpts"].transpose(1, 2)[pairs.image, pairs.anchor].unflatten(1, tuple(branch.kpt_shape))
    ours = (offsets[..., :2] + grid.points[pairs.anchor, None]) * grid.strides[pairs.anchor, None]
    true, box, assigner = _true_keypoints(rows, pairs.row), rows.box[pairs.row], branch.assigner
    visible, area = true[..., 2] > 0, (box[:, 2:] - box[:, :2]).prod(1, keepdim=True) * _BODY
    spread = (2 * assigner.sigmas).pow(2) * (area + assigner.eps) * 2
    near = (-(ours.float() - true[..., :2]).pow(2).sum(2) / spread).exp()
    similarity = (near * visible).sum(1) / visible.sum(1).clamp(min=1)
    return torch.where(visible.any(1), similarity.to(of_boxes.dtype), of_boxes)


def _likelihood(branch: Any, apart: Any, logits: Any, visible: Any) -> Any:
    """Return the residual log-likelihood loss (Li et al., 2021) over the visible keypoints."""
    sigma = logits.float().sigmoid().clamp(min=torch.finfo(logits.dtype).tiny)
    error = apart / (sigma + 1e-9)
    counted = visible & error.isfinite().all(2)
    error = torch.where(counted[..., None], error, 0).clamp(-_LARGEST_ERROR, _LARGEST_ERROR).flatten(0, 1)
    weights = (branch.target_weights * counted).flatten()
    over_all_slots = branch.rle_loss(sigma.flatten(0, 1), branch.flow_model.log_prob(error), error, weights)
    return (over_all_slots * len(error) / counted.sum().clamp(min=1)).clamp(min=0)


def terms(
    branch: Any, predicted: dict[str, Any], rows: Rows, grid: Grid, assigned: Assignment, flow: bool
) -> list[Any]:
    """Return the position loss, the visibility loss and, with `flow`, the likelihood loss."""
    raw = assigned.at_slots(predicted["kpts"]).unflatten(1, tuple(branch.kpt_shape))
    points, true = grid.points[assigned.anchor, None], _true_keypoints(rows, assigned.row)
    ours = raw[..., :2] + points if hasattr(branch, "flow_model") else raw[..., :2] * 2 + (points - 0.5)
    theirs, visible = (
        true[..., :2] / grid.strides[assigned.anchor, None],
        (true[..., 2] != 0) & assigned.filled[:, None],
    )
    box, count = boxes.in_cells(rows, grid, assigned), assigned.filled.sum().clamp(min=1)
    area = torch.where(assigned.filled[:, None], (box[:, 2:] - box[:, :2]).prod(1, keepdim=True), 1)
    found = [branch.keypoint_loss(ours, theirs, visible, area) * len(ours) / count]
    if raw.shape[2] == 3:
        each = functional.binary_cross_entropy_with_logits(raw[..., 2], visible.float(), reduction="none")
        found.append(assigned.total(each.mean(1)) / count)
    else:
        found.append(torch.zeros_like(found[0]))
    if flow:
        logits = assigned.at_slots(predicted["kpts_sigma"]).unflatten(1, (-1, 2))
        found.append(_likelihood(branch, ours - theirs, logits, visible))
    return found

"""Task-aligned assignment (Feng et al., TOOD, 2021) with Ultralytics' results, in tensors whose shapes never change.

Each label proposes its best anchors, and an anchor with several proposals goes to the label that it overlaps most. Only
pairs of a label and an anchor inside it are scored. Ties among a label's anchors are broken as in Ultralytics, because
`topk` gets the same rows. Where two anchors differ only in the last bit of their scores, either may be chosen.
"""

from dataclasses import dataclass
from typing import Any

import torch

from yolotune.training.accelerations.loss.grid import Grid
from yolotune.training.accelerations.loss.labels import Rows
from yolotune.training.compat import losses

_INSIDE = 1e-9  # pixels


def _within_upright(boxes: Any, x: Any, y: Any) -> Any:
    left, top, right, bottom = boxes.split(1, 1)
    return (x - left > _INSIDE) & (right - x > _INSIDE) & (y - top > _INSIDE) & (bottom - y > _INSIDE)


def _within_rotated(boxes: Any, x: Any, y: Any) -> Any:
    """Return which points are in each box. A point is if it projects onto both edges that meet at one corner."""
    origin, before, _, after = losses.corners(boxes).unbind(1)
    right, down = x - origin[:, :1], y - origin[:, 1:]

    def falls_on(edge: Any) -> Any:
        along = right * edge[:, :1] + down * edge[:, 1:]
        return (along >= 0) & (along <= (edge * edge).sum(1, keepdim=True))

    return falls_on(before - origin) & falls_on(after - origin)


def inside(rows: Rows, grid: Grid) -> Any:
    """Return, for each label and anchor, whether the anchor is inside the label's box."""
    within = _within_upright if rows.reach.shape[1] == 4 else _within_rotated
    return within(rows.reach, *grid.pixels.unbind(1)) & rows.real[:, None]


def largest(size: int, places: Any, values: Any, empty: float) -> Any:
    """Return the largest value at each index. Unlike a sum, this does not depend on the order of a GPU's threads."""
    return values.new_full((size,), empty).scatter_reduce_(0, places.flatten(), values.flatten(), "amax")


class Pairs:
    """The (label, anchor) pairs where `inside` is true, padded to a capacity. A model's branches share them."""

    def __init__(self, inside: Any, rows: Rows, capacity: int) -> None:
        self.inside, anchors = inside, inside.shape[1]
        so_far = inside.flatten().cumsum(0, dtype=torch.int32)
        numbers = torch.arange(capacity, dtype=torch.int32, device=inside.device)
        self.real = numbers < so_far[-1]
        self._entries = torch.where(self.real, torch.searchsorted(so_far, numbers + 1), numbers % inside.numel())
        self._numbers = (so_far - 1).clamp_(0, capacity - 1)
        self.row, self.anchor = self._entries // anchors, self._entries % anchors
        self.image = rows.image[self.row]

    def spread(self, values: Any) -> Any:
        """Expand one value per pair into a table of labels by anchors, with zero where there is no pair."""
        return torch.where(self.inside, values.index_select(0, self._numbers).view_as(self.inside), 0)

    def pick(self, values: Any) -> Any:
        """Return each pair's value from a table of labels by anchors."""
        return values.flatten()[self._entries]


@dataclass(frozen=True)
class Assignment:
    owner: Any
    """For each image and anchor, its label's row, or -1."""
    weight: Any
    """For each image and anchor, the target score of its label's class."""
    # The assigned anchors again, in a few slots for each row. A slot's anchor is in its row's image.
    image: Any
    anchor: Any
    filled: Any
    row: Any
    """For each slot, the row of the label that got its anchor."""

    def at_slots(self, predictions: Any) -> Any:
        """Return each slot's predictions. Empty slots get zero, which also keeps their NaNs out of the gradients."""
        return torch.where(self.filled[:, None], predictions.transpose(1, 2)[self.image, self.anchor], 0)

    def total(self, values: Any) -> Any:
        return torch.where(self.filled, values.flatten(), 0).sum()


def fit(assigner: Any, scores: Any, overlaps: Any) -> Any:
    """Return the task-alignment metric, by which a label ranks its anchors."""
    return scores.pow(assigner.alpha) * overlaps.pow(assigner.beta)


def _best_overlapping(pairs: Pairs, overlaps: Any, cells: int, count: int) -> Any:
    """Return, for each image and anchor, the first row among those that overlap it most, or `count` if none does."""
    cell, overlaps = pairs.image * pairs.inside.shape[1] + pairs.anchor, torch.where(pairs.real, overlaps, 0)
    is_best = (overlaps > 0) & (overlaps == largest(cells, cell, overlaps, 0)[cell])
    return -largest(cells, cell, -torch.where(is_best, pairs.row, count), -count)


def assign(assigner: Any, rows: Rows, pairs: Pairs, scores: Any, overlaps: Any, images: int) -> Assignment:
    """Assign anchors to labels. `scores` and `overlaps` hold each pair's predicted class score and overlap."""
    (count, anchors), device = pairs.inside.shape, scores.device
    cells, row, start = images * anchors, torch.arange(count, device=device)[:, None], rows.image[:, None] * anchors
    fits = pairs.spread(fit(assigner, scores, overlaps))
    slots = fits.topk(assigner.topk).indices
    proposed, cell = pairs.inside.gather(1, slots), start + slots
    last = largest(cells, cell, torch.where(proposed, row, -1), -1)
    earliest = -largest(cells, cell, -torch.where(proposed, row, count), -count)
    best = _best_overlapping(pairs, overlaps, cells, count)
    # Where no label overlaps it at all, Ultralytics gives a contested anchor to the image's first label.
    best = torch.where(best < count, best, rows.first[last.clamp(min=0)])
    owner, filled = torch.where(earliest < last, best, last), proposed & (last[cell] == row)
    if (fewer := getattr(assigner, "topk2", assigner.topk)) != assigner.topk:
        owned = owner.view(images, anchors)[rows.image] == row
        slots = (fits * owned).topk(fewer).indices
        filled, cell = owned.gather(1, slots), start + slots
        owner = largest(cells, cell, torch.where(filled, row, -1), -1)

    won, anchor, filled = owner[cell].clamp(min=0).flatten(), slots.flatten(), filled.flatten()
    won_fit, won_overlap = (torch.where(filled, each[won, anchor], 0) for each in (fits, pairs.spread(overlaps)))
    scaled = won_fit * largest(count, won, won_overlap, 0)[won] / (largest(count, won, won_fit, 0)[won] + assigner.eps)
    weight = largest(cells, cell, torch.where(filled, scaled, 0), 0)
    image = rows.image[:, None].expand_as(slots).flatten()
    return Assignment(owner.view(images, anchors), weight.view(images, anchors), image, anchor, filled, won)

"""The anchors for one image shape. Ultralytics builds them again in every step; here they are built once."""

from typing import Any

import torch

from yolotune.training.compat import losses


class Grid:
    """Anchor points and strides. They have the predictions' dtype, as in Ultralytics, so that they round alike."""

    def __init__(self, levels: tuple[tuple[int, int], ...], strides: tuple[float, ...], like: Any) -> None:
        self.levels, self.level_strides = levels, strides
        self.height, self.width = (side * strides[0] for side in levels[0])
        self.points, self.strides = losses.make_anchors(
            [like.new_empty(0, 0, *level) for level in levels], strides, 0.5
        )
        self.pixels = self.points * self.strides
        self.anchors = len(self.points)
        self.size = like.new_tensor([self.width, self.height] * 2)
        self.blur = max(1.0, torch.finfo(like.dtype).eps * max(levels[0]))
        """How many extra anchors a box's side can span, because the anchors' positions are rounded."""

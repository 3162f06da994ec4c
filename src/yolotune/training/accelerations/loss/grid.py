"""The anchors of one image shape, which Ultralytics builds anew in every step."""

from typing import Any

import torch

from yolotune.training.compat import losses


class Grid:
    """Its tensors have the predictions' type, as Ultralytics' have, so that they round alike."""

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
        """How many more anchors a side can span, because their positions are rounded."""

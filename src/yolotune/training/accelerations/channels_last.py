"""Runs convolutions in the channels-last memory layout, where Ultralytics does not offer it."""

import copy
import math
from typing import Any

import torch

from yolotune.inputs import features
from yolotune.knobs.declaration import FP16, FP32
from yolotune.training.accelerations import Accelerator
from yolotune.training.accelerations.state import snapshot
from yolotune.training.compat import optimizers, state
from yolotune.training.seams import replaced
from yolotune.training.trainer import Plain


class ChannelsLast(Accelerator):
    def is_stock(self) -> bool:
        return self.trainer.device.type == "cuda" and features.has_channels_last()

    def unavailable(self) -> str | None:
        if optimizers.is_musgd(self.trainer.optimizer) and features.musgd_needs_the_usual_layout():
            return "this release's MuSGD fails in that layout; 8.4.190's does not."
        return "it gives wrong results on MPS." if self.trainer.device.type == "mps" else None

    def rounding(self, images: Any) -> float:
        """Return the relative rounding error that this layout adds.

        On a CPU, BatchNorm then keeps its sums in fp32, and a sum of n terms is off by about √n rounding steps. The
        first layer has the longest sum, at half the image's width and height. On a GPU, cuDNN picks other TF32 kernels.
        """
        return FP32 * math.sqrt(images[:, 0].numel() / 4) if self.trainer.device.type == "cpu" else FP16

    def _lay_out(self, layout: Any) -> None:
        for tensor in (*snapshot.weights(self.trainer), *state.gradients(self.trainer), *state.moments(self.trainer)):
            if tensor.ndim == 4:
                tensor.data = tensor.data.to(memory_format=layout)
        state.forget_addresses(self.trainer)

    def install(self) -> None:
        self._lay_out(torch.channels_last)

    def undo(self) -> None:
        self._lay_out(torch.contiguous_format)

    def wraps(self, point: str) -> bool:
        if point == "optimizer_step":  # on releases without channels-last, MuSGD calls `view` on each gradient
            return not features.has_channels_last() and optimizers.is_musgd(self.trainer.optimizer)
        return super().wraps(point)

    def optimizer_step(self, trainer: Any, plain: Plain) -> Any:
        for weight in trainer.model.parameters():
            if weight.grad is not None:
                weight.grad = weight.grad.contiguous()
        return plain()

    def save_model(self, trainer: Any, plain: Plain) -> Any:
        """Save contiguous weights. Releases without channels-last cannot fuse channels-last weights after loading."""
        if features.has_channels_last():
            return plain()
        ema = trainer.ema
        with replaced(ema, "ema", copy.deepcopy(ema.ema).to(memory_format=torch.contiguous_format)):
            return plain()

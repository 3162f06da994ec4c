"""Validates with each BatchNorm folded into its convolution, as Ultralytics' final validation does."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from torch.nn.utils.fusion import fuse_conv_bn_weights

from yolotune.training.accelerations import AS_PLANNED, Accelerator
from yolotune.training.accelerations.checks.audit import apart
from yolotune.training.compat import validation
from yolotune.training.seams import shadowed
from yolotune.training.trainer import Plain
from yolotune.training.usercode.dependencies import Code

_TOLERANCE = 1e-3  # for one layer's output; sound ones differ by about 1e-6


def _folded(block: Any) -> tuple[Any, Any]:
    conv, norm = block.conv, block.bn
    statistics = norm.running_mean, norm.running_var, norm.eps
    weight, bias = fuse_conv_bn_weights(conv.weight, conv.bias, *statistics, norm.weight, norm.bias)
    return weight.detach(), bias.detach()


class Folding(Accelerator):
    rehearsed, counted = False, "validations"

    def depends_on(self) -> list[Code]:
        return validation.code_of_a_block()

    def unavailable(self) -> str | None:
        if self.trainer.device.type != "cpu":
            return "it runs only on a CPU."
        return "the model is compiled or quantised." if validation.has_its_own_network(self.trainer) else None

    def _forward(self, block: Any, folded: Plain, audited: bool, images: Any) -> Any:
        result = block.conv._conv_forward(images, *folded(block))
        if audited:
            self.audit.judge("outputs", apart([result[:1]], [block.bn(block.conv(images[:1]))]), _TOLERANCE)
        self.fallback_reason = None
        return block.act(result)

    @contextlib.contextmanager
    def _one_batch(self, folded: Plain) -> Iterator[None]:
        audited = self.audit.is_due()
        with contextlib.ExitStack() as shadows:
            for block in validation.foldable_blocks(self.trainer):
                shadows.enter_context(
                    shadowed(block, "forward", functools.partial(self._forward, block, folded, audited))
                )
            yield

    def validate(self, trainer: Any, plain: Plain) -> Any:
        self.fallback_reason = AS_PLANNED  # until a block has run
        folded = functools.cache(_folded)
        with validation.each_batch_inside(trainer.validator, lambda: self._one_batch(folded)):
            return plain()

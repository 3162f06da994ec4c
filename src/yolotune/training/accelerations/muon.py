"""Makes MuSGD's bf16 matrix products in fp32, and rounds each to bf16.

That is what bf16 instructions do. Without them torch has only a very slow routine. The optimizer's code is unchanged.
"""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from yolotune.training.accelerations import Accelerator
from yolotune.training.accelerations.checks.audit import Audit, apart
from yolotune.training.compat import optimizers
from yolotune.training.trainer import Plain
from yolotune.training.usercode.dependencies import Code

_PRODUCTS = {"matmul", "__matmul__", "mm", "bmm", "addmm", "baddbmm"}
_AUDITED_ROWS = 2  # of each product; all of them would take seconds
_TOLERANCE = 2**-7  # one step of bf16


def _in_fp32(product: Any, matrices: tuple[Any, ...], options: dict[str, Any]) -> Any:
    return product(*(each.float() for each in matrices), **options).bfloat16()


class _Products(TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, audit: Audit | None) -> None:
        super().__init__()
        self._audit = audit

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = kwargs or {}
        is_product = getattr(function, "__name__", "") in _PRODUCTS and options.keys() <= {"alpha", "beta"}
        if not (is_product and all(each.dtype == torch.bfloat16 and each.ndim > 1 for each in args)):
            return function(*args, **options)
        result = _in_fp32(function, args, options)
        if self._audit:
            plain = function(*(each[..., :_AUDITED_ROWS, :] for each in args[:-1]), args[-1], **options)
            self._audit.judge("products", apart([result[..., :_AUDITED_ROWS, :]], [plain]), _TOLERANCE)
        return result


class Muon(Accelerator):
    rehearsed, speeds_up_rehearsals = False, True

    def depends_on(self) -> list[Code]:
        return optimizers.code_of_a_step(self.trainer)

    def is_stock(self) -> bool:
        return not optimizers.is_musgd(self.trainer.optimizer)

    def unavailable(self) -> str | None:
        if optimizers.is_watched(self.trainer.optimizer):
            return "the optimizer has hooks, whose products it would change too."
        return None if self.trainer.device.type == "cpu" else "it runs only on a CPU."

    def optimizer_step(self, trainer: Any, plain: Plain) -> Any:
        self.fallback_reason = self.unavailable()
        if self.fallback_reason:
            return plain()
        with _Products(self.audit if self.audit.is_due() else None):
            return plain()

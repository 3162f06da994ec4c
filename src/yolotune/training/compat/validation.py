"""Ultralytics' validation."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

_FOUND = math.log(0.001)  # as a logit: the least score that validation keeps
_SPACING = 4  # cells between made-up boxes. At 640 px that gives 525, of which NMS keeps up to 300.


def _raise_some_scores(branch: Any, inputs: Any, logits: Any) -> None:
    if logits.ndim == 4 and logits.amax() < _FOUND:
        logits[:, 0, ::_SPACING, ::_SPACING] = _FOUND / 2


@contextlib.contextmanager
def finding_boxes(trainer: Any) -> Iterator[None]:
    """A head that has not learned yet finds nothing, and so would spare validation its NMS and its matching."""
    layers = getattr(trainer.ema and trainer.ema.ema, "model", None)
    head = layers[-1] if hasattr(layers, "__getitem__") and layers is not None else None
    with contextlib.ExitStack() as hooks:
        for name in ("cv3", "one2one_cv3"):
            for branch in getattr(head, name, None) or ():
                hooks.callback(branch.register_forward_hook(_raise_some_scores).remove)
        yield

"""A stand-in for CUDA graphs on a CPU. It gains no speed, but has the same limits, so that tests can hit them."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_flatten, tree_map

from yolotune.training.accelerations.recording import NotRecordable, Replay, T

_aten = torch.ops.aten
_INDEXING = (_aten.index, _aten.index_put, _aten.index_put_)
CONVERSIONS = (torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.cpu)
"""Methods that wait for a GPU. On a CPU they call no operator, so `waits` cannot see them."""


def waits(operator: Any, args: tuple[Any, ...]) -> bool:
    """Return whether, on a GPU, the host would wait here: for a value, for a size, or to send a list of numbers."""
    if operator.overloadpacket in _INDEXING:
        masks = [index for index in args[1] if index is not None and index.dtype in (torch.bool, torch.uint8)]
        return bool(masks) and (operator.overloadpacket is _aten.index or args[2].numel() > 1)
    if operator.overloadpacket is _aten.lift_fresh:
        return bool(args[0].ndim)
    return any(tag in operator.tags for tag in (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape))


def _tensors(tree: Any) -> list[Any]:
    return [leaf for leaf in tree_flatten(tree)[0] if isinstance(leaf, torch.Tensor)]


def _by_address(tree: Any) -> Any:
    """Return aliases of the tensors, which keep this memory and shape even if the tensors later change theirs."""
    return tree_map(lambda leaf: leaf.data if isinstance(leaf, torch.Tensor) else leaf, tree)


class _NoConversions(TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in CONVERSIONS:
            raise NotRecordable(f"it waits for the device, in {function.__name__}()")
        return function(*args, **(kwargs or {}))


class _Tape(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, keep: bool) -> None:
        super().__init__()
        self._keep = keep
        self._calls: list[Any] = []

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if waits(operator, args):
            raise NotRecordable(f"it waits for the device, in {operator.overloadpacket.__name__}")
        result = operator(*args, **(kwargs or {}))
        moves_data = not (operator.is_view or torch.Tag.inplace_view in operator.tags)
        if self._keep and moves_data and operator.namespace != "profiler":
            self._calls.append((operator, *_by_address((args, kwargs or {}, _tensors(result)))))
        return result

    def play(self) -> None:
        for operator, args, kwargs, kept in self._calls:
            for old, new in zip(kept, _tensors(operator(*args, **kwargs)), strict=False):
                if old.data_ptr() != new.data_ptr():
                    old.copy_(new)


class TapePool:
    def __init__(self) -> None:
        self._results: list[list[Any]] = []

    def try_out(self, work: Callable[[], object]) -> None:
        with _disable_current_modes(), _NoConversions(), _Tape(keep=False):
            work()

    def record(self, work: Callable[[], T]) -> tuple[T, Replay]:
        tape, results = _Tape(keep=True), self._results
        with _disable_current_modes(), _NoConversions(), tape:
            result = work()
        results.append([tensor.data for tensor in _tensors(result) if tensor.is_floating_point()])
        later = len(results)

        def replay() -> None:
            """Play the tape hidden from autograd, autocast and dispatch modes, as a CUDA graph would be."""
            with contextlib.ExitStack() as unseen:
                for context in (_disable_current_modes(), torch.no_grad(), torch.autocast("cpu", enabled=False)):
                    unseen.enter_context(context)
                for tensor in (tensor for each in results[later:] for tensor in each):
                    tensor.fill_(math.nan)  # the worst that sharing a pool can do
                tape.play()

        return result, replay

    def crowds_the_device(self) -> bool:
        return False

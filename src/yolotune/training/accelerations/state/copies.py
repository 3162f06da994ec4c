"""Copies many tensors with only a few kernel launches."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch


@torch.no_grad()  # type: ignore[untyped-decorator]
def copy_all(targets: Sequence[Any], sources: Sequence[Any]) -> None:
    """Copy sources to targets, with one call per dtype. torch would copy a mixed list tensor by tensor."""
    by_type: dict[Any, list[tuple[Any, Any]]] = {}
    for target, source in zip(targets, sources, strict=True):
        by_type.setdefault(target.dtype, []).append((target, source))
    for pairs in by_type.values():
        if hasattr(torch, "_foreach_copy_"):  # from torch 2.1
            torch._foreach_copy_(*map(list, zip(*pairs, strict=True)))
        else:
            for target, source in pairs:
                target.copy_(source)


def layouts(tensors: Sequence[Any]) -> Hashable:
    return tuple((tensor.shape, tensor.stride(), tensor.dtype, tensor.device) for tensor in tensors)


def clones(tensors: Sequence[Any]) -> list[Any]:
    copies = [torch.empty_like(tensor) for tensor in tensors]
    copy_all(copies, tensors)
    return copies


class CopyBuffers:
    """Reusable memory for the copies that every step makes. A copy is valid until the next one with its name."""

    def __init__(self) -> None:
        self._kept: dict[str, tuple[Hashable, list[Any]]] = {}

    def clones(self, name: str, tensors: Sequence[Any]) -> list[Any]:
        if not tensors:
            return []
        wanted, (layout, copies) = layouts(tensors), self._kept.get(name, (None, []))
        if layout == wanted:
            copy_all(copies, tensors)
        else:
            self._kept[name] = wanted, clones(tensors)
        return self._kept[name][1]

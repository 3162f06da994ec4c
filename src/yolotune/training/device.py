"""All that differs between CPU, CUDA and MPS during a burst."""

from typing import Any

import torch

from yolotune.domain.machine import Gpu


def synchronise(device: Any) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    elif device.type == "mps":
        torch.mps.synchronize()


def plans_each_shape(device: Any) -> bool:
    """Whether the first batch of each shape is slow. Validation's batches are rectangles of many shapes."""
    return bool(device.type != "cpu")


def peak_memory(device: Any) -> int | None:
    if device.type == "cuda":
        return int(torch.cuda.max_memory_reserved(device))
    return int(torch.mps.driver_allocated_memory()) if device.type == "mps" else None


def limit_memory(device: Any, count: int | None) -> None:
    """Make our own allocation fail before another job's does."""
    if device.type == "cuda" and count:
        total = torch.cuda.get_device_properties(device).total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, count / total), device)


def cuda_devices() -> tuple[Gpu, ...]:
    """The GPUs in CUDA's order. This creates no context, so it takes no memory from any of them."""
    if not torch.cuda.is_available():
        return ()
    cards = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    return tuple(
        Gpu(
            index=index,
            uuid=str(card.uuid) if hasattr(card, "uuid") else None,
            name=card.name,
            total_bytes=card.total_memory,
            capability=(card.major, card.minor),
            unified=bool(getattr(card, "is_integrated", False)),
        )
        for index, card in enumerate(cards)
    )

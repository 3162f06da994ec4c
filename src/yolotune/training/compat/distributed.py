"""What Ultralytics' trainer assumes of several ranks, which holds only for GPUs that it has launched itself."""

import contextlib
from typing import Any

import torch
import torch.distributed as dist

from yolotune.training.seams import diverted


def ddp_on(device: Any) -> contextlib.AbstractContextManager[None]:
    """Ultralytics wraps the model for a GPU whose index it guesses. Name the real device instead."""
    # A static graph insists on an exchange in every backward pass, and CPU ranks have one a step.
    own = {"device_ids": [device.index]} if device.type == "cuda" else {"device_ids": None, "static_graph": False}
    return diverted(
        torch.nn.parallel.DistributedDataParallel,
        "__init__",
        lambda plain, *args, **options: plain(*args, **options | own),
    )


def gloo_average() -> contextlib.AbstractContextManager[None]:
    """Validation averages its loss with `ReduceOp.AVG`, which only NCCL is sure to have."""

    def averaging(reduce: Any, tensor: Any, dst: int, op: Any = dist.ReduceOp.SUM) -> None:
        if op == dist.ReduceOp.AVG:
            tensor /= dist.get_world_size()
            op = dist.ReduceOp.SUM
        reduce(tensor, dst, op)

    return diverted(dist, "reduce", averaging)


def exchanges_in_backward(trainer: Any) -> bool:
    return bool(getattr(trainer.model, "require_backward_grad_sync", False))


def validates_together(trainer: Any) -> bool:
    return bool(trainer.world_size > 1)

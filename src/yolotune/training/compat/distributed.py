"""Works around what Ultralytics assumes about ranks, which is true only of GPU ranks that it launched itself."""

import contextlib
from typing import Any

import torch
import torch.distributed as dist

from yolotune.training.seams import diverted


def ddp_on(device: Any) -> contextlib.AbstractContextManager[None]:
    """Make DDP use this device inside the block, in place of the GPU index that Ultralytics guesses."""
    # A static graph needs a gradient exchange in every backward pass, but CPU ranks exchange once per optimizer step.
    own = {"device_ids": [device.index]} if device.type == "cuda" else {"device_ids": None, "static_graph": False}
    return diverted(
        torch.nn.parallel.DistributedDataParallel,
        "__init__",
        lambda plain, *args, **options: plain(*args, **options | own),
    )


def gloo_average() -> contextlib.AbstractContextManager[None]:
    """Emulate `ReduceOp.AVG` inside the block. Validation uses it for its loss, but only NCCL is sure to have it."""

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

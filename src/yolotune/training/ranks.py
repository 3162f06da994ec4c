"""Data-parallel training on torch.distributed: NCCL between GPUs, gloo between CPU ranks."""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from yolotune.training.compat import environment

_LEAVING_SECONDS = 3


@dataclass(frozen=True)
class Group:
    rank: int
    local_rank: int
    size: int
    rendezvous: str

    @classmethod
    def local(cls, rank: int, size: int, folder: Path) -> "Group":
        """Return a group on one machine. Its ranks meet through a file, so they need no port."""
        file = folder / "rendezvous"  # torch decodes a URL's escapes only on Windows
        return cls(rank, rank, size, file.as_uri() if sys.platform == "win32" else f"file://{file}")

    @classmethod
    def from_torchrun(cls) -> "Group | None":
        size = int(os.environ.get("WORLD_SIZE", "1"))
        if size < 2 or "LOCAL_RANK" not in os.environ:
            return None
        return cls(int(os.environ["RANK"]), int(os.environ["LOCAL_RANK"]), size, "env://")


@contextlib.contextmanager
def membership(group: Group | None) -> Iterator[None]:
    """Make Ultralytics treat this process as a rank inside the block, and as an ordinary process afterwards."""
    if group is None:
        yield
        return
    values = {"LOCAL_RANK": str(group.local_rank)}
    if group.rendezvous != "env://" and sys.platform != "win32":
        values["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    added = {name: value for name, value in values.items() if name not in os.environ}
    os.environ.update(added)
    environment.set_rank(group.rank, group.local_rank)
    try:
        yield
    finally:
        environment.set_rank(-1, -1)
        for name in added:
            del os.environ[name]


def size() -> int:
    """Return the number of ranks. Some builds of torch, such as Jetson's, have no `distributed`."""
    return int(dist.get_world_size()) if dist.is_available() and dist.is_initialized() else 1


def is_first() -> bool:
    return size() == 1 or dist.get_rank() == 0


@functools.cache
def _voters() -> Any:
    return dist.new_group(backend="gloo")


def slowest(*values: float) -> list[float]:
    """Return each value's maximum over the ranks, so that they all decide the same. It never waits for a GPU."""
    if size() == 1:
        return list(values)
    tensor = torch.tensor(values, dtype=torch.float64)
    dist.all_reduce(tensor, dist.ReduceOp.MAX, _voters())
    return list(tensor.tolist())


def gathered(value: Any) -> list[Any]:
    """Return every rank's value on the first rank, and nothing of use on the others."""
    if size() == 1:
        return [value]
    values = [None] * size()
    dist.gather_object(value, values if is_first() else None, 0, _voters())
    return values


def leave(wait: bool = True) -> None:
    """Leave the process group. Pass `wait=False` after an error, when the other ranks may never answer."""
    _voters.cache_clear()
    if size() == 1:
        return
    if wait:
        dist.destroy_process_group()
        return

    def abandon() -> None:
        with contextlib.suppress(Exception):
            abort = getattr(dist.distributed_c10d, "_abort_process_group", None)  # from torch 2.6
            abort() if abort and dist.get_backend() == "nccl" else dist.destroy_process_group()

    (leaving := threading.Thread(target=abandon, daemon=True)).start()
    leaving.join(_LEAVING_SECONDS)

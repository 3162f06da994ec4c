"""Data-parallel training on torch.distributed: NCCL between GPUs, gloo between CPU ranks."""

import contextlib
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from yolotune.training import internals


@dataclass(frozen=True)
class Group:
    rank: int
    local_rank: int
    size: int
    rendezvous: str

    @classmethod
    def local(cls, rank: int, size: int, folder: Path) -> "Group":
        """Ranks on one machine meet in a file, so they need no port."""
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
    """Have Ultralytics see this process as a rank, and as an ordinary process afterwards."""
    if group is None:
        yield
        return
    values = {"LOCAL_RANK": str(group.local_rank)}
    if group.rendezvous != "env://" and sys.platform != "win32":
        values["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    added = {name: value for name, value in values.items() if name not in os.environ}
    os.environ.update(added)
    internals.set_rank(group.rank, group.local_rank)
    try:
        yield
    finally:
        internals.set_rank(-1, -1)
        for name in added:
            del os.environ[name]


def _average_gradients(model: Any) -> None:
    """One exchange for each optimizer step gives the same sum as DDP's one for each batch."""
    parameters = [p for p in model.parameters() if p.requires_grad]
    used = torch.tensor([float(p.grad is not None) for p in parameters])
    flat = torch.cat([*((torch.zeros_like(p) if p.grad is None else p.grad).reshape(-1) for p in parameters), used])
    dist.all_reduce(flat)
    flat /= dist.get_world_size()
    *gradients, used = flat.split([*(p.numel() for p in parameters), len(parameters)])
    for parameter, gradient, share in zip(parameters, gradients, used.tolist(), strict=True):
        if share:
            parameter.grad = torch.empty_like(parameter).copy_(gradient.view(parameter.shape))


def distributed(base: Any, group: Group) -> Any:
    class RankTrainer(base):  # type: ignore[misc]
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs)
            self.world_size, self.ddp = group.size, False
            self.args.rect = False  # as Ultralytics' own launcher does

        def _setup_ddp(self) -> None:
            if self.device.type == "cuda":  # type: ignore[has-type]
                named = str(self.args.device).split(",")
                own = len(named) > group.local_rank and not internals.overwrites_visible_devices()
                self.device = torch.device("cuda", int(named[group.local_rank]) if own else group.local_rank)
                self.accelerator = torch.cuda
                torch.cuda.set_device(self.device)
            backend = "nccl" if self.device.type == "cuda" and dist.is_nccl_available() else "gloo"
            dist.init_process_group(backend, group.rendezvous, timedelta(hours=3), group.size, group.rank)
            paths: list[Any] = [self.save_dir, self.last, self.best]  # type: ignore[has-type]
            dist.broadcast_object_list(paths, 0)
            self.save_dir, self.last, self.best = paths

        def _setup_train(self) -> None:
            with internals.ddp_on(self.device):
                super()._setup_train()
            if self.device.type == "cpu":
                self.model.require_backward_grad_sync = False

        def optimizer_step(self) -> None:
            if self.device.type == "cpu":
                _average_gradients(self.model)
            super().optimizer_step()

        def validate(self) -> Any:
            with internals.gloo_average():
                return super().validate()

        def final_eval(self) -> None:
            """Rank 0 does it alone: Ultralytics' shared version needs GPUs, and one disk under every node."""
            dist.destroy_process_group()
            if group.rank == 0:
                internals.set_rank(-1, -1)
                # It builds a loader over the whole split, which must take no more memory than one rank's did.
                self.validator.dataloader = None
                self.validator.args.batch, self.validator.args.workers = self.test_loader.batch_size, 0
                super().final_eval()

    return RankTrainer

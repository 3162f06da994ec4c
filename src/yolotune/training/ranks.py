"""Data-parallel training on torch.distributed: NCCL between GPUs, gloo between CPU ranks."""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from yolotune.inputs import features
from yolotune.training import workspace
from yolotune.training.compat import distributed, environment, models, optimizers
from yolotune.training.trainer import Hook, Plain

_LEAVING_SECONDS = 3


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
    environment.set_rank(group.rank, group.local_rank)
    try:
        yield
    finally:
        environment.set_rank(-1, -1)
        for name in added:
            del os.environ[name]


def size() -> int:
    """Some builds of torch, such as Jetson's, have no `distributed`."""
    return int(dist.get_world_size()) if dist.is_available() and dist.is_initialized() else 1


def is_first() -> bool:
    return size() == 1 or dist.get_rank() == 0


@functools.cache
def _voters() -> Any:
    return dist.new_group(backend="gloo")


def slowest(*values: float) -> list[float]:
    """Each value's maximum over the ranks, so that all of them decide alike. It never waits for a GPU."""
    if size() == 1:
        return list(values)
    tensor = torch.tensor(values, dtype=torch.float64)
    dist.all_reduce(tensor, dist.ReduceOp.MAX, _voters())
    return list(tensor.tolist())


def leave(wait: bool = True) -> None:
    """After an error, the other ranks may never come to the exchange that ending a group waits for."""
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


def _average_gradients(trainer: Any) -> None:
    """One exchange for each optimizer step gives the same sum as DDP's one for each batch."""
    shared = workspace.of(trainer)
    shared.inventory.refresh()  # a callback may have unfrozen layers
    gradients = shared.gradients()
    missing = [place for place, weight in enumerate(gradients.weights) if weight.grad is None]
    gradients.attach(range(len(gradients.weights)))
    gradients.marks.fill_(1)
    if missing:
        gradients.marks[missing] = 0
    # Ultralytics multiplies each rank's loss by their number, which suits a sum. Its GPUs do so for a mean too.
    as_one_process = trainer.device.type == "cpu" and models.has_mean_loss(trainer)
    for flat in gradients.flat.values():
        dist.all_reduce(flat.div_(dist.get_world_size() ** (1 + as_one_process)))
    if missing:  # a weight that no rank has used gets no step, as in plain training
        for place, share in zip(missing, gradients.marks[missing].tolist(), strict=True):
            if not share:
                gradients.weights[place].grad = None


class RankHook(Hook):
    """Makes a trainer one rank of a group, in place of Ultralytics' own launcher."""

    def __init__(self, group: Group, once_a_step: bool = False) -> None:
        self._group, self._once_a_step = group, once_a_step

    def created(self, trainer: Any) -> None:
        trainer.world_size, trainer.ddp = self._group.size, False
        trainer.args.rect = False  # as Ultralytics' own launcher does

    def setup_ddp(self, trainer: Any, plain: Plain) -> None:
        group = self._group
        if trainer.device.type == "cuda":
            named = str(trainer.args.device).split(",")
            own = len(named) > group.local_rank and not features.hides_gpus()
            trainer.device = torch.device("cuda", int(named[group.local_rank]) if own else group.local_rank)
            trainer.accelerator = torch.cuda
            torch.cuda.set_device(trainer.device)
        backend = "nccl" if trainer.device.type == "cuda" and dist.is_nccl_available() else "gloo"
        dist.init_process_group(backend, group.rendezvous, timedelta(hours=3), group.size, group.rank)
        paths = [trainer.save_dir, trainer.last, trainer.best]
        dist.broadcast_object_list(paths, 0)
        trainer.save_dir, trainer.last, trainer.best = paths

    def setup_train(self, trainer: Any, plain: Plain) -> None:
        with distributed.ddp_on(trainer.device):
            plain()
        wanted = trainer.device.type == "cpu" or (self._once_a_step and not trainer.args.compile)
        if wanted and optimizers.has_stock_loop(trainer):  # another might never call `optimizer_step`
            trainer.model.require_backward_grad_sync = False

    def after_callbacks(self, trainer: Any, event: str) -> None:
        if event == "on_train_batch_start" and "optimizer_step" in vars(
            trainer
        ):  # a replacement on the object may never come to ours
            trainer.model.require_backward_grad_sync = True

    def optimizer_step(self, trainer: Any, plain: Plain) -> Any:
        if not distributed.exchanges_in_backward(trainer):
            _average_gradients(trainer)
        return plain()

    def validate(self, trainer: Any, plain: Plain) -> Any:
        with distributed.gloo_average():
            return plain()

    def final_eval(self, trainer: Any, plain: Plain) -> None:
        """Rank 0 does it alone: Ultralytics' shared version needs GPUs, and one disk under every node."""
        dist.destroy_process_group()
        if self._group.rank == 0:
            environment.set_rank(-1, -1)
            # It builds a loader over the whole split, which must take no more memory than one rank's did.
            trainer.validator.dataloader = None
            trainer.validator.args.batch, trainer.validator.args.workers = trainer.test_loader.batch_size, 0
            plain()

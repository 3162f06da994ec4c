"""All that a trainer has learnt and counted by the end of an epoch: how to copy it, and how to put it back."""

import time
from importlib.metadata import version
from typing import Any

import torch
import ultralytics
from torch.utils._pytree import tree_map

from yolotune.training import device
from yolotune.training.compat import checkpoints, distributed, models, streams

_COUNTS = ("epoch", "epochs", "best_fitness", "fitness", "metrics", "loss_names", "tloss", "lr", "stop")
STREAM = ("the batch size", "the number of ranks", "the number of workers", "the number of images")
"""The conditions under which two loaders make the same batches."""


def _on_the_host(values: Any, trainer: Any) -> Any:
    copies = tree_map(
        lambda each: checkpoints.copy_on_the_host(each.detach()) if torch.is_tensor(each) else each, values
    )
    device.synchronise(trainer.device)
    return copies


def conditions(trainer: Any) -> dict[str, str]:
    """Return what must stay as it is for a run to go on exactly."""
    loader, on_cuda = trainer.train_loader, trainer.device.type == "cuda"
    counts = trainer.batch_size, max(1, trainer.world_size), getattr(loader, "num_workers", 0), len(loader.dataset)
    facts = dict(zip(STREAM, counts, strict=True)) | {
        "the device": torch.cuda.get_device_name(trainer.device) if on_cuda else trainer.device.type,
        "the number of threads": None if on_cuda else torch.get_num_threads(),
        "mixed precision": bool(trainer.amp) and trainer.args.amp,
        "the cache": trainer.args.cache,
        "torch": torch.__version__,
        "NumPy": version("numpy"),
        "Ultralytics": ultralytics.__version__,
    }
    return {name: str(value) for name, value in facts.items()}


def of_this_rank(trainer: Any, rank: int) -> dict[str, Any]:
    """Return what differs between ranks: BatchNorm's statistics, gradients that wait for a step, and random state."""
    network, has_its_own = models.network(trainer), rank == 0 or not distributed.exchanges_in_backward(trainer)
    gradients = {name: weight.grad for name, weight in network.named_parameters() if weight.grad is not None}
    tensors = {"buffers": dict(network.named_buffers()), "gradients": gradients if has_its_own else None}
    return dict(_on_the_host(tensors, trainer)) | {
        "process": streams.state_of_a_process(trainer.train_loader.dataset),
        "device": torch.cuda.get_rng_state(trainer.device) if trainer.device.type == "cuda" else None,
        "loader": streams.state_of(trainer.train_loader),
    }


def _numbers_of(criterion: Any) -> dict[str, Any] | None:
    """Return a loss's plain numbers. YOLO26's shifts its weight from one head to the other in each epoch."""
    return criterion and {name: value for name, value in vars(criterion).items() if isinstance(value, int | float)}


def of_all_ranks(trainer: Any) -> dict[str, Any]:
    network = models.network(trainer)
    found = {
        "weights": dict(network.named_parameters()),
        "frozen": [name for name, weight in network.named_parameters() if not weight.requires_grad],
        "ema": dict(trainer.ema.ema.state_dict()),
        "updates": trainer.ema.updates,
        "optimizer": trainer.optimizer.state_dict(),
        "scheduler": trainer.scheduler.state_dict(),
        "scaler": trainer.scaler.state_dict(),
        "stopper": dict(vars(trainer.stopper)),
        "criterion": _numbers_of(getattr(network, "criterion", None)),
        "counts": {name: getattr(trainer, name, None) for name in _COUNTS},
    }
    return dict(_on_the_host(found, trainer))


def seconds_trained(trainer: Any) -> float:
    return float(time.time() - trainer.train_time_start)


def start_after(trainer: Any, saved: dict[str, Any]) -> None:
    """Tell a trainer that has been set up at which epoch its loop is to begin."""
    trainer.start_epoch, trainer.resume = saved["counts"]["epoch"] + 1, True
    if trainer.args.time:  # it has been working out the epochs as it went
        trainer.epochs = trainer.args.epochs = saved["counts"]["epochs"]
        trainer._setup_scheduler()


def _copy_into(tensors: dict[str, Any], saved: dict[str, Any]) -> None:
    if {name: each.shape for name, each in tensors.items()} != {name: each.shape for name, each in saved.items()}:
        raise ValueError("the network has other layers than it had")
    for name, tensor in tensors.items():
        tensor.copy_(saved[name])


@torch.no_grad()  # type: ignore[untyped-decorator]
def restore(trainer: Any, saved: dict[str, Any], seconds: float) -> None:
    network = models.network(trainer)
    _copy_into(dict(network.named_parameters()), saved["weights"])
    for name, weight in network.named_parameters():
        weight.requires_grad_(name not in saved["frozen"])
    if trainer.ema:
        _copy_into(trainer.ema.ema.state_dict(), saved["ema"])
        trainer.ema.updates = saved["updates"]
    for then, now in zip(saved["optimizer"]["param_groups"], trainer.optimizer.param_groups, strict=False):
        then.update({key: now[key] for key in now.keys() & {"fused", "foreach", "capturable"}})  # the device decides
    trainer.optimizer.load_state_dict(saved["optimizer"])
    for weight, kept in trainer.optimizer.state.items():  # a fused step needs them in the weights' layout
        for name, moment in kept.items():
            if torch.is_tensor(moment) and moment.shape == weight.shape and moment.stride() != weight.stride():
                kept[name] = torch.empty_like(weight, dtype=moment.dtype).copy_(moment)
    trainer.scheduler.load_state_dict(dict(saved["scheduler"]))
    if saved["scaler"]:
        trainer.scaler.load_state_dict(saved["scaler"])
    vars(trainer.stopper).update(saved["stopper"])
    if saved["criterion"]:
        if getattr(network, "criterion", None) is None:
            network.criterion = network.init_criterion()
        vars(network.criterion).update(saved["criterion"])
    vars(trainer).update({name: value for name, value in saved["counts"].items() if name not in {"epoch", "epochs"}})
    trainer.train_time_start -= seconds


@torch.no_grad()  # type: ignore[untyped-decorator]
def restore_this_rank(trainer: Any, saved: list[dict[str, Any]], rank: int, same_stream: bool) -> None:
    """Restore a rank's part. A rank that the run did not have takes the first's tensors, and keeps its own draws."""
    network, own = models.network(trainer), saved[rank if rank < len(saved) else 0]
    _copy_into(dict(network.named_buffers()), own["buffers"])
    gradients = saved[0]["gradients"] if own["gradients"] is None else own["gradients"]
    for name, weight in network.named_parameters():
        weight.grad = torch.empty_like(weight).copy_(gradients[name]) if name in gradients else None
    if rank < len(saved):
        streams.restore_a_process(trainer.train_loader.dataset, own["process"])
        streams.restore(trainer.train_loader, own["loader"], same_stream)
        if own["device"] is not None and trainer.device.type == "cuda":
            torch.cuda.set_rng_state(own["device"], trainer.device)


def end_training(trainer: Any, is_first: bool) -> None:
    """Do what Ultralytics' loop does after its last epoch."""
    trainer.final_eval()
    if is_first:
        if trainer.args.plots:
            trainer.plot_metrics()
        trainer.run_callbacks("on_train_end")

"""Makes a trainer one rank of a group, and averages the ranks' gradients."""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from yolotune.domain.placement import gpu_indices, parse_device
from yolotune.inputs import features
from yolotune.training.accelerations.state import workspace
from yolotune.training.compat import distributed, environment, models, optimizers
from yolotune.training.ranks import Group
from yolotune.training.trainer import Hook, Plain


def _average_gradients(trainer: Any) -> None:
    """Average the ranks' gradients once per optimizer step. The sum is the same as with DDP's exchange per batch."""
    shared = workspace.of(trainer)
    shared.inventory.refresh()  # a callback may have unfrozen layers
    gradients = shared.gradients()
    missing = [place for place, weight in enumerate(gradients.weights) if weight.grad is None]
    gradients.attach(range(len(gradients.weights)))
    gradients.marks.fill_(1)
    if missing:
        gradients.marks[missing] = 0
    # Ultralytics multiplies each rank's loss by the number of ranks, which is right only for a summed loss.
    # On the CPU, undo that for a mean loss. On GPUs, keep what plain Ultralytics does.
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
            named = gpu_indices(parse_device(trainer.args.device))  # none under torchrun, if the job names none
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
        if wanted and optimizers.has_stock_loop(trainer):  # a custom loop might never call `optimizer_step`
            trainer.model.require_backward_grad_sync = False

    def after_callbacks(self, trainer: Any, event: str) -> None:
        if event == "on_train_batch_start" and "optimizer_step" in vars(
            trainer
        ):  # a method set on the trainer object may bypass our `optimizer_step`
            trainer.model.require_backward_grad_sync = True

    def optimizer_step(self, trainer: Any, plain: Plain) -> Any:
        if not distributed.exchanges_in_backward(trainer):
            _average_gradients(trainer)
        return plain()

    def validate(self, trainer: Any, plain: Plain) -> Any:
        with distributed.gloo_average():
            return plain()

    def final_eval(self, trainer: Any, plain: Plain) -> None:
        """Run the final validation on rank 0 alone. Ultralytics' own needs GPUs, and a disk that all nodes share."""
        dist.destroy_process_group()
        if self._group.rank == 0:
            environment.set_rank(-1, -1)
            # It builds a loader over the whole split, which must take no more memory than one rank's did.
            trainer.validator.dataloader = None
            trainer.validator.args.batch, trainer.validator.args.workers = trainer.test_loader.batch_size, 0
            plain()

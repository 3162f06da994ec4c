"""The network's forward and backward passes, replayed as CUDA graphs."""

import functools
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from yolotune.training import inventory, workspace
from yolotune.training.accelerations import AS_PLANNED, Accelerator
from yolotune.training.compat import distributed, models, shadowed
from yolotune.training.graphs import NotRecordable
from yolotune.training.graphs.shelf import Shelf, kernel_choices, shapes
from yolotune.training.trainer import Plain

_HOOKED = "the network has hooks, which a replay would not call."
_UNSAVED = "there is no recent checkpoint: the step must be recorded again, and a failed capture would end the run."


class Graph(Accelerator):
    records = same_forward = True

    def __init__(self, trainer: Any) -> None:
        super().__init__(trainer)
        self._shelf = Shelf(trainer)
        self._full_batch = (0, 0)
        """The trainer's batch size, and the most images that this rank has had at that size."""

    def _is_hooked(self) -> bool:
        return workspace.of(self.trainer).inventory.refresh().has_hooks or inventory.global_hooks()

    def unavailable(self) -> str | None:
        if self.trainer.device.type not in {"cuda", "cpu"}:
            return f"there are no graphs on {self.trainer.device.type}."
        if not hasattr(torch, "get_autocast_dtype"):
            return "it needs torch 2.4 or later."
        if self.trainer.args.compile:
            return "compile=True replaces the same code."
        if distributed.exchanges_in_backward(self.trainer):
            return "DDP exchanges gradients during the backward pass."
        return _HOOKED if self._is_hooked() else None

    def install(self) -> None:
        workspace.of(self.trainer).recording = True

    def undo(self) -> None:
        shared = workspace.of(self.trainer)
        shared.recording = shared.replayed = False
        shared.forget_recordings()

    def forward(self, plain: Plain, inputs: Any) -> Any:
        """Every task's loss reaches the network through `predict`."""
        network = models.network(self.trainer)
        workspace.of(self.trainer).replayed, self.aside = False, "the model does not call its own `predict`."
        self._plain_predict, self._called = network.predict, False
        with shadowed(network, "predict", self._predict):
            return plain(inputs)

    def _is_partial(self, images: Any) -> bool:
        size, most = self._full_batch
        self._full_batch = self.trainer.batch_size, max(len(images), most * (size == self.trainer.batch_size))
        return len(images) < self._full_batch[1]

    def _predict(self, images: Any, *args: Any, **options: Any) -> Any:
        plain, shared = self._plain_predict, workspace.of(self.trainer)
        if self._called or not torch.is_grad_enabled():  # a second replay would overwrite the first one's activations
            return plain(images, *args, **options)
        self._called, hooked = True, self._is_hooked()
        parts, structure = tree_flatten(((images, *args), options))
        tensors = [part for part in parts if isinstance(part, torch.Tensor)]
        constants = tuple(Ellipsis if isinstance(part, torch.Tensor) else part for part in parts)
        if not all(part is Ellipsis or isinstance(part, bool | int | float | str | None) for part in constants):
            raise NotRecordable("it takes an object that is not a tensor, a list or a dict")
        self._shelf.rest_on((shared.inventory.version, self.trainer.batch_size))
        key = plain, shapes(tensors), constants, tuple(options), kernel_choices(self.trainer.device)
        if hooked or self._is_partial(images) or not self._shelf.is_due(key):
            self.aside = _HOOKED if hooked else _UNSAVED if self._shelf.put_off else AS_PLANNED
            self._shelf.make_room()
            return plain(images, *args, **options)
        function = functools.partial(_call, plain, constants, structure)
        recorded = self._shelf.differentiable(key, function, tensors, shared.inventory.modules)
        self.aside, shared.replayed = None, True
        return recorded(*tensors)

    def validate(self, plain: Plain) -> Any:
        self._shelf.make_room()
        return plain()


def _call(function: Plain, constants: tuple[Any, ...], structure: Any, *tensors: Any) -> Any:
    given = iter(tensors)
    args, options = tree_unflatten([next(given) if part is Ellipsis else part for part in constants], structure)
    return function(*args, **options)

"""Lists a model's tensors, and detects changes to the model cheaply enough to do so in every step."""

import itertools
import operator
from types import SimpleNamespace
from typing import Any

import torch

# Attributes to ignore: those that yolotune patches during a step, and those that only the loss reads.
_NOT_THE_NETWORK = ("forward", "predict", "loss", "criterion", "args")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_PLAIN_VALUES = (bool, int, float, str, tuple, torch.Size)


def _same_value(one: Any, other: Any) -> bool:
    if type(one) is not type(other) or not isinstance(one, _PLAIN_VALUES):
        return one is other
    return len(one) == len(other) and all(map(_same_value, one, other)) if isinstance(one, tuple) else one == other


def _is_hooked(weight: Any) -> bool:
    return bool(weight._backward_hooks or getattr(weight, "_post_accumulate_grad_hooks", None))


def _contents(holder: Any, depth: int = 2) -> list[Any]:
    """Return live views of a container's values, and of the values of the containers inside it."""
    if isinstance(holder, SimpleNamespace):
        holder = vars(holder)
    if not depth or not isinstance(holder, dict | list):
        return []
    values = holder.values() if isinstance(holder, dict) else holder
    return [values, *(view for value in values for view in _contents(value, depth - 1))]


class Inventory:
    """A model's modules and tensors, with a `version` that rises when `refresh` finds a change.

    Walking a model takes a millisecond, so this walks it once and then only compares what it saw. It notices changes to
    any layer's attributes, training mode, hooks, frozen weights and tensors' addresses.
    """

    def __init__(self, model: Any) -> None:
        self.model = model
        self.version = 0
        self._walk()

    def _walk(self) -> None:
        self.modules = list(self.model.modules())
        self.parameters, self.buffers = list(self.model.parameters()), list(self.model.buffers())
        holders = [*self._own_values(), *map(vars, self.modules[1:])]
        self._views = [view for holder in holders for view in _contents(holder)]
        self._values = self._values_now()
        self._tensors = [value for value in self._values if isinstance(value, torch.Tensor)]
        device = self.parameters[0].device if self.parameters else None
        self._on_the_host = [tensor for tensor in self._tensors if tensor.device != device]
        self._places = self._places_now()
        on_layers = (getattr(module, name, None) for module in self.modules for name in _HOOKS)
        self.has_hooks = any(on_layers) or any(map(_is_hooked, self.parameters))
        """Whether a layer or weight has hooks: Python functions that torch calls during a step."""

    def _own_values(self) -> list[Any]:
        return [value for name, value in vars(self.model).items() if name not in _NOT_THE_NETWORK]

    def _values_now(self) -> list[Any]:
        return [*self._own_values(), *itertools.chain.from_iterable(self._views)]

    def _places_now(self) -> list[Any]:
        return [
            *map(torch.Tensor.data_ptr, self._tensors),
            *map(operator.attrgetter("requires_grad"), self.parameters),
            *map(_is_hooked, self.parameters),
            *(tensor.tolist() for tensor in self._on_the_host if tensor.numel() <= 16),  # such as the strides
        ]

    def refresh(self) -> "Inventory":
        now, then = self._values_now(), self._values
        same = len(now) == len(then) and (all(map(operator.is_, now, then)) or all(map(_same_value, now, then)))
        if same and self._places_now() == self._places:
            self._values = now
        else:
            self.version += 1
            self._walk()
        return self


def global_hooks() -> bool:
    return any(getattr(torch.nn.modules.module, f"_global{name}", None) for name in _HOOKS)

"""The update rules of SGD, MuSGD and Adam, for one parameter group.

Values that warm-up and schedules change are passed as numbers on the device. Those numbers can also skip a step: with a
zero gradient, a learning rate of 0 and a momentum of 1, nothing moves.
"""

import abc
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch.optim.adam import adam
from torch.optim.adamw import adamw

from yolotune.training.compat import optimizers
from yolotune.training.usercode.origin import is_upstream

_UNUSED_OPTIONS = ("maximize", "dampening", "amsgrad", "differentiable")  # Ultralytics never sets them


def add_scaled(targets: list[Any], values: list[Any], factor: Any) -> None:
    """Add `values * factor` to `targets`. `factor` is a tensor, which torch's `alpha=` does not accept."""
    torch._foreach_add_(targets, torch._foreach_mul(values, factor))


class Group(abc.ABC):
    def __init__(self, optimizer: Any, options: dict[str, Any]) -> None:
        self._optimizer, self._options = optimizer, options
        self._owners = [weight for weight in options["params"] if weight.grad is not None]
        self._weights, self.grads = [weight.data for weight in self._owners], [weight.grad for weight in self._owners]
        self._state: list[Any] = []

    def _moments(self, name: str) -> list[Any]:
        """Return each weight's moment, made if missing, in the weight's memory layout.

        Fused kernels need that layout, and a checkpoint may have another.
        """
        for weight in self._owners:
            kept = self._optimizer.state[weight]
            if kept.get(name) is None:
                kept[name] = torch.zeros_like(weight)
            elif kept[name].stride() != weight.stride():
                kept[name] = torch.empty_like(weight).copy_(kept[name])
        moments = [self._optimizer.state[weight][name] for weight in self._owners]
        self._state += moments
        return moments

    def written(self) -> list[Any]:
        return [*self._weights, *self._state]

    @abc.abstractmethod
    def frozen(self) -> Hashable:
        """Return the options that `step` reads from Python, which a recording fixes."""

    @abc.abstractmethod
    def numbers(self, skipped: bool) -> list[float]:
        """Return the numbers that `step` reads from the device, in the order that it reads them."""

    @abc.abstractmethod
    def step(self, numbers: Iterator[Any], overflowed: Any) -> None: ...


class _Sgd(Group):
    def __init__(self, optimizer: Any, options: dict[str, Any], name: str = "momentum_buffer") -> None:
        super().__init__(optimizer, options)
        self._velocities = self._moments(name)

    def frozen(self) -> Hashable:
        return type(self), self._options["nesterov"], bool(self._options["weight_decay"])

    def numbers(self, skipped: bool) -> list[float]:
        options = self._options
        return [0.0, 1.0, 0.0] if skipped else [-float(options["lr"]), options["momentum"], options["weight_decay"]]

    def step(self, numbers: Iterator[Any], overflowed: Any) -> None:
        rate, momentum, decay = next(numbers), next(numbers), next(numbers)
        if self._options["weight_decay"]:
            add_scaled(self.grads, self._weights, decay)
        add_scaled(self._weights, self._direction(self._velocities, self.grads, momentum), rate)

    def _direction(self, velocities: list[Any], pushes: list[Any], momentum: Any) -> list[Any]:
        torch._foreach_mul_(velocities, momentum)
        torch._foreach_add_(velocities, pushes)
        if not self._options["nesterov"]:
            return velocities
        return list(torch._foreach_add(pushes, torch._foreach_mul(velocities, momentum)))


class _Muon(_Sgd):
    """MuSGD's rule: an orthogonalised step along the mean of recent gradients, and then an SGD step."""

    def __init__(self, optimizer: Any, options: dict[str, Any]) -> None:
        super().__init__(optimizer, options, "momentum_buffer_SGD")
        self._means, self._in_one_call = self._moments("momentum_buffer"), optimizers.muon_takes_lists()

    def numbers(self, skipped: bool) -> list[float]:
        rate, momentum, decay = super().numbers(skipped)
        return [rate * self._optimizer.muon, momentum, 1 - momentum, rate * self._optimizer.sgd, momentum, decay]

    def step(self, numbers: Iterator[Any], overflowed: Any) -> None:
        rate, momentum, share = next(numbers), next(numbers), next(numbers)
        direction = self._direction(self._means, torch._foreach_mul(self.grads, share), momentum)
        add_scaled(self._weights, optimizers.orthogonalised(direction, self._in_one_call), rate)
        super().step(numbers, overflowed)


class _Adam(Group):
    """Adam or AdamW through torch's fused kernel, which skips the step by itself after an overflow."""

    def __init__(self, optimizer: Any, options: dict[str, Any]) -> None:
        super().__init__(optimizer, options)
        for weight in self._owners:
            kept = optimizer.state[weight]
            if "step" not in kept or kept["step"].device != weight.device or kept["step"].dtype != torch.float32:
                kept["step"] = weight.new_full((), float(kept.get("step", 0)), dtype=torch.float32)
        self._counts = [optimizer.state[weight]["step"] for weight in self._owners]
        self._means, self._squares = self._moments("exp_avg"), self._moments("exp_avg_sq")
        self._state += self._counts
        self._rule = adamw if options.get("decoupled_weight_decay", type(optimizer) is torch.optim.AdamW) else adam
        first, second = map(float, options["betas"])
        self._fixed = {"beta1": first, "beta2": second, "weight_decay": options["weight_decay"], "eps": options["eps"]}

    def frozen(self) -> Hashable:
        return self._rule, *self._fixed.values()

    def numbers(self, skipped: bool) -> list[float]:
        return [float(self._options["lr"])]

    def step(self, numbers: Iterator[Any], overflowed: Any) -> None:
        tensors: tuple[list[Any], ...] = self._weights, self.grads, self._means, self._squares, [], self._counts
        options = {"fused": True, "amsgrad": False, "maximize": False, **self._fixed}
        self._rule(*tensors, lr=next(numbers), found_inf=overflowed, **options)


def lasting_options(group: dict[str, Any]) -> list[Any]:
    """Return a group's options, but for those that `Group.numbers` reads anew in each step."""
    return [value for name, value in group.items() if name not in {"params", "lr", "momentum"}]


def _is_adam(optimizer: Any) -> bool:
    return type(optimizer) in {torch.optim.Adam, torch.optim.AdamW}


def why_unknown(optimizer: Any) -> str | None:
    is_musgd = optimizers.is_musgd(optimizer) and is_upstream(type(optimizer).step)
    if not (_is_adam(optimizer) or type(optimizer) is torch.optim.SGD or is_musgd):
        return f"the optimizer is {type(optimizer).__name__}, and not SGD, MuSGD, Adam or AdamW."
    if option := next((o for o in _UNUSED_OPTIONS for group in optimizer.param_groups if group.get(o)), None):
        return f"the optimizer has {option} set."
    if type(optimizer) is torch.optim.SGD and not all(group["momentum"] for group in optimizer.param_groups):
        return "SGD has no momentum."
    return None


def groups(optimizer: Any) -> list[Group]:
    """Return a `Group` for each parameter group that has gradients, creating any missing optimizer state."""
    used = (group for group in optimizer.param_groups if any(weight.grad is not None for weight in group["params"]))
    return [
        (_Adam if _is_adam(optimizer) else _Muon if each.get("use_muon") else _Sgd)(optimizer, each) for each in used
    ]


def hand_back(optimizer: Any) -> None:
    """Move Adam's step counts back to the host, where torch keeps them unless it is fused or capturable."""
    for group in optimizer.param_groups if _is_adam(optimizer) else ():
        for weight in () if group["fused"] or group["capturable"] else group["params"]:
            if "step" in (kept := optimizer.state.get(weight, {})):
                kept["step"] = kept["step"].cpu()

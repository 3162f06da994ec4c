"""Records a function of tensors as two graphs: its forward pass, and a backward pass that adds to fixed gradients.

torch's own `make_graphed_callables` hands its static gradients to autograd, which can corrupt accumulated ones
(pytorch issue 181723).
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from yolotune.training.accelerations.recording import NotRecordable, Pool
from yolotune.training.accelerations.state.copies import copy_all
from yolotune.training.accelerations.state.gradients import Gradients


class StaticTensors:
    """Tensors at fixed addresses, outside any pool. Recordings that never run in the same step share them."""

    def __init__(self) -> None:
        self._kept: dict[Any, Any] = {}

    def like(self, role: str, tensors: Sequence[Any]) -> list[Any]:
        keys = [(role, place, t.shape, t.stride(), t.dtype) for place, t in enumerate(tensors)]
        for key, tensor in zip(keys, tensors, strict=True):
            if key not in self._kept:
                self._kept[key] = torch.zeros_like(tensor)
        return [self._kept[key] for key in keys]


@contextlib.contextmanager
def _new_leaves(modules: Sequence[Any]) -> Iterator[dict[int, tuple[Any, Any]]]:
    """Replace the modules' weights with aliases, and yield each (weight, alias) pair by the alias's id.

    Autograd ties a weight to the stream that first used it, for as long as an old loss or DDP refers to it. A backward
    pass that touches the default stream cannot be captured.
    """
    places = [(m._parameters, name, w) for m in modules for name, w in m._parameters.items() if w is not None]
    aliases = {id(w): (w, torch.nn.Parameter(w.data, w.requires_grad)) for _, _, w in places}
    for holder, name, weight in places:
        holder[name] = aliases[id(weight)][1]
    try:
        yield {id(alias): (weight, alias) for weight, alias in aliases.values()}
    finally:
        for holder, name, weight in places:
            holder[name] = weight


@contextlib.contextmanager
def _without_autocast_cache() -> Iterator[None]:
    """Turn off autocast's cache. A replay would never refresh a half-precision weight that came from it."""
    enabled = torch.is_autocast_cache_enabled()
    torch.clear_autocast_cache()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(enabled)


def _leaves_behind(output: Any) -> set[int]:
    """Return the ids of the leaf tensors that the output's gradient reaches."""
    leaves, seen, nodes = {id(output)} if output.is_leaf else set(), set(), [output.grad_fn]
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            seen.add(node)
            nodes += (following for following, _ in node.next_functions)
            if hasattr(node, "variable"):
                leaves.add(id(node.variable))
    return leaves


class Recorded:
    """A recorded function. Call it with tensors like those that it was recorded with, once per backward pass."""

    def __init__(
        self,
        function: Callable[..., Any],
        inputs: Sequence[Any],
        modules: Sequence[Any],
        gradients: Gradients,
        pool: Pool,
        statics: StaticTensors,
    ) -> None:
        self._gradients, self._device = gradients, inputs[0].device
        self._inputs = statics.like("input", inputs)
        self._wanted = [place for place, tensor in enumerate(inputs) if tensor.requires_grad]
        self._input_grads = statics.like("input's gradient", [inputs[place] for place in self._wanted])
        self._anchor = torch.zeros((), requires_grad=True, device=self._device)
        self._turn = 0
        copy_all(self._inputs, inputs)
        with _without_autocast_cache():
            pool.try_out(lambda: self._try(function, modules))
            with _new_leaves(modules) as weights:
                leaves = self._input_leaves()
                result, self._forward = pool.record(lambda: function(*leaves))
                outputs = self._take_apart(result, weights, leaves)
                self._incoming = statics.like("output's gradient", [out for out in outputs if out.requires_grad])
                _, self._backward = pool.record(lambda: self._differentiate(outputs, weights, leaves, add=True))
        self._outputs = [output.data for output in outputs]
        self._constant = [not output.requires_grad for output in outputs]

    def _input_leaves(self) -> list[Any]:
        return [tensor.data.requires_grad_(place in self._wanted) for place, tensor in enumerate(self._inputs)]

    def _try(self, function: Callable[..., Any], modules: Sequence[Any]) -> None:
        with _new_leaves(modules) as weights:
            leaves = self._input_leaves()
            outputs = self._take_apart(function(*leaves), weights, leaves)
            self._incoming = [torch.zeros_like(output) for output in outputs if output.requires_grad]
            self._differentiate(outputs, weights, leaves, add=False)

    def _take_apart(self, result: Any, weights: dict[int, tuple[Any, Any]], leaves: Sequence[Any]) -> list[Any]:
        self._parts, self._structure = tree_flatten(result)
        self._tensor_places = [place for place, part in enumerate(self._parts) if isinstance(part, torch.Tensor)]
        outputs = [self._parts[place] for place in self._tensor_places]
        self._parts = [None if isinstance(part, torch.Tensor) else part for part in self._parts]
        behind = [_leaves_behind(output) for output in outputs if output.requires_grad]
        if not all(isinstance(part, bool | int | float | str | None) for part in self._parts):
            raise NotRecordable("it returns an object that is not a tensor, a list or a dict")
        if not behind or set().union(*behind) - weights.keys() - set(map(id, leaves)):
            raise NotRecordable("its gradients go to tensors that are not its layers' weights")
        place = self._gradients.place
        self._reached = [{place[id(weights[leaf][0])] for leaf in each if leaf in weights} for each in behind]
        self._trained = [leaf for leaf in weights if any(leaf in each for each in behind)]
        return outputs

    def _differentiate(
        self, outputs: Sequence[Any], weights: dict[int, tuple[Any, Any]], leaves: Sequence[Any], add: bool
    ) -> None:
        trained, wanted = [weights[leaf] for leaf in self._trained], [leaves[place] for place in self._wanted]
        with torch.autocast(self._device.type, enabled=False):
            grads = torch.autograd.grad(
                [output for output in outputs if output.requires_grad],
                [*wanted, *(alias for _, alias in trained)],
                self._incoming,
                allow_unused=True,
            )
        for target, grad in zip(self._input_grads, grads[: len(wanted)], strict=True):
            target.zero_() if grad is None else target.copy_(grad)
        sums: dict[bool, list[tuple[Any, Any]]] = {}
        for (weight, _), grad in zip(trained, grads[len(wanted) :], strict=True):
            if add and grad is not None:
                buffer = self._gradients.buffers[self._gradients.place[id(weight)]]
                sums.setdefault(buffer.stride() == grad.stride(), []).append((buffer, grad))
        for pairs in sums.values():  # grouped, since one gradient in another layout would disable the fused kernel
            torch._foreach_add_(*map(list, zip(*pairs, strict=True)))

    def __call__(self, *inputs: Any) -> Any:
        parts = list(self._parts)
        for place, output in zip(self._tensor_places, _Replayed.apply(self, self._anchor, *inputs), strict=True):
            parts[place] = output
        return tree_unflatten(parts, self._structure)

    def forward(self, context: Any, inputs: Sequence[Any]) -> tuple[Any, ...]:
        copy_all(self._inputs, inputs)
        self._forward()
        self._turn += 1
        context.recorded, context.turn = self, self._turn
        outputs = [output.detach() for output in self._outputs]
        context.mark_non_differentiable(*(out for out, fixed in zip(outputs, self._constant, strict=True) if fixed))
        context.set_materialize_grads(False)
        return tuple(outputs)

    def backward(self, turn: int, all_grads: Sequence[Any]) -> list[Any]:
        if turn != self._turn:
            raise NotRecordable("a backward pass came late, when its activations were gone")
        self._turn += 1
        grads = [grad for grad, constant in zip(all_grads, self._constant, strict=True) if not constant]
        given = [place for place, grad in enumerate(grads) if grad is not None]
        if unused := [buffer for buffer, grad in zip(self._incoming, grads, strict=True) if grad is None]:
            torch._foreach_zero_(unused)
        copy_all([self._incoming[place] for place in given], [grads[place] for place in given])
        if reached := set().union(*(self._reached[place] for place in given)):
            self._gradients.attach(sorted(reached))
        self._backward()
        of_inputs = dict(zip(self._wanted, self._input_grads, strict=True))
        return [of_inputs.get(place) for place in range(len(self._inputs))]


class _Replayed(torch.autograd.Function):  # type: ignore[misc]
    """Connects a replay to autograd. `anchor` requires a gradient, so that backward runs even if no input does."""

    @staticmethod
    def forward(context: Any, recorded: Recorded, anchor: Any, *inputs: Any) -> Any:
        return recorded.forward(context, inputs)

    @staticmethod
    def backward(context: Any, *grads: Any) -> Any:
        if torch.is_grad_enabled():
            raise NotRecordable("the loss takes a gradient of a gradient")
        # Drop the reference: the trainer's last loss keeps this node alive, and must not keep the graphs' memory too.
        recorded, context.recorded = context.recorded, None
        if recorded is None:
            raise NotRecordable("a backward pass came twice, when its activations were gone")
        return None, None, *recorded.backward(context.turn, grads)

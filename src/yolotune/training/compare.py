"""Compares training steps with plain Ultralytics', within tolerances that a control sets.

The control is plain Ultralytics with every weight moved by one rounding step. A deep network magnifies that, untrained
ones a thousandfold, so no fixed tolerance could both pass honest rounding and catch a fault. Each step starts from the
plain run's weights, so that differences do not add up.
"""

import contextlib
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import median
from typing import Any

import numpy as np
import torch

from yolotune.domain.trial import Check, CheckStatus
from yolotune.knobs.declaration import FP32
from yolotune.training.compat import models, state

MARGIN = 8  # times the control's deviation. A judgement, which `benchmarks/checks.py` puts to the test.
_METRIC_STEP = 1e-4  # mAP moves in steps as detections swap places, which a control may happen not to show
PIXELS_OFF, PIXEL_BIAS = 0.002, 0.05  # judgements, which `benchmarks/loading.py` puts to the test
Deviation = tuple[float, float]
"""Over all tensors, and of the tensor at the lowest tenth. A fault in every gradient shows even in the steadiest."""


def _copies(tensors: Any) -> list[Any]:
    return [tensor.detach().to("cpu", copy=True) for tensor in tensors]


def deviation(ours: Sequence[Any], plain: Sequence[Any]) -> Deviation:
    if [tensor.shape for tensor in ours] != [tensor.shape for tensor in plain]:
        return math.inf, math.inf
    # Where plain fp16 training overflows, as it does in its first steps, there is nothing to compare with.
    pairs = [(one.float(), other.float()) for one, other in zip(ours, plain, strict=True) if other.isfinite().all()]
    norms = [(float((one - other).norm()), float(other.norm())) for one, other in pairs]
    apart, size = (math.hypot(*(pair[side] for pair in norms)) for side in (0, 1))
    if not math.isfinite(apart) or (apart and not size):
        return math.inf, math.inf
    each = sorted(apart / size for apart, size in norms if size)
    return apart and apart / size, each[len(each) // 10] if len(each) >= 10 else 0.0


def identical(ours: Any, plain: Any) -> bool:
    """Of nested lists and dicts of arrays, tensors and plain values."""
    if isinstance(plain, dict):
        return (
            isinstance(ours, dict) and ours.keys() == plain.keys() and all(identical(ours[k], plain[k]) for k in plain)
        )
    if isinstance(plain, list | tuple):
        return isinstance(ours, list | tuple) and len(ours) == len(plain) and all(map(identical, ours, plain))
    if torch.is_tensor(plain):
        return bool(torch.is_tensor(ours) and ours.dtype == plain.dtype and torch.equal(ours, plain))
    return bool(np.array_equal(ours, plain) if isinstance(plain, np.ndarray) else ours == plain)


def pixels(ours: Sequence[Any], plain: Sequence[Any]) -> Check:
    """Of images in levels from 0 to 255. The deviation is the share of values that are more than one level apart."""
    if [each.shape for each in ours] != [each.shape for each in plain]:
        return Check("pixels", "differs", None, PIXELS_OFF, "its images have another shape than plain Ultralytics'.")
    errors = torch.cat([(one.float() - other).flatten() for one, other in zip(ours, plain, strict=True)])
    off, bias = float((errors.abs() > 1.01).float().mean()), float(errors.mean())
    figures = (
        f"{1 - off:.2%} of its pixel values are within one level of plain Ultralytics', with a bias of {bias:.3f}."
    )
    status: CheckStatus = "close" if errors.any() else "equal"
    return Check(
        "pixels", status if off <= PIXELS_OFF and abs(bias) < PIXEL_BIAS else "differs", off, PIXELS_OFF, figures
    )


class Recorder:
    """Without `plain`, it keeps what it sees. With it, it keeps how far that is from what `plain` saw.

    With a `rounding` it is a control. A `late` one leaves the forward pass alone, and moves the loss by that much.
    """

    def __init__(
        self, trainer: Any, plain: "Recorder | None" = None, rounding: float = 0.0, late: bool = False
    ) -> None:
        self._late = late
        self._network, self._plain, self.rounding = models.network(trainer), plain, rounding
        self._trainer = trainer
        self._signs = torch.Generator().manual_seed(0)
        self.seen: dict[str, list[list[Any]]] = defaultdict(list)
        self.deviations: dict[str, list[Deviation]] = defaultdict(list)
        self._starts: list[list[Any]] = []
        self._before: list[Any] = []

    def saw(self, name: str, tensors: Any) -> None:
        if self._plain is None:
            self.seen[name].append(_copies(tensors))
        else:
            self.deviations[name].append(
                deviation(_copies(tensors), self._plain.seen[name][len(self.deviations[name])])
            )

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def align(self, network: Any) -> None:
        """Give the network the weights that the plain run's had at this point. A control then moves them."""
        tensors = [*network.parameters(), *network.buffers()]
        if self._plain is None:
            self._starts.append(_copies(tensors))
            return
        for tensor, start in zip(tensors, self._plain._starts[len(self._starts)], strict=True):
            tensor.copy_(start)
        self._starts.append([])
        if self.rounding and not self._late:
            self._move(network, self.rounding)

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def _move(self, network: Any, rounding: float) -> None:
        for weight in network.parameters():
            # Kernels move at random. Biases move together, since equal values are all rounded the same way.
            signs = (
                torch.randint(0, 2, weight.shape, generator=self._signs) * 2 - 1 if weight.ndim > 1 else torch.ones(1)
            )
            weight.mul_(1 + rounding * signs.to(weight))

    def _statistics(self) -> list[Any]:
        return [buffer for buffer in self._network.buffers() if buffer.is_floating_point()]

    def begin_step(self) -> None:
        self.align(self._network)
        self._before = _copies([*self._network.parameters(), *self._statistics()])

    def _averages(self) -> list[Any]:
        return _copies(tensor for tensor in state.averages(self._trainer) if tensor.is_floating_point())

    def saw_batch(self, batch: Any) -> None:
        self.saw("batches", (batch[key] for key in sorted(batch) if isinstance(batch[key], torch.Tensor)))

    def saw_loss(self, losses: Any) -> Any:
        """Returns those to differentiate."""
        self.saw("losses", [losses])
        return losses * (1 + self.rounding) if self._late else losses

    def has_same_forward(self) -> bool:
        return not any(overall for overall, _ in self.deviations["batchnorm"])

    @contextlib.contextmanager
    def ending_step(self) -> Iterator[None]:
        """Around the optimizer's step."""
        averages = self._averages()
        if self._late:
            self._move(self._network, FP32)
        with state.gradients_before_clipping(self._trainer) as gradients:
            yield
        self.saw("gradients", gradients)
        weights = list(self._network.parameters())
        moves = [now - then for now, then in zip(_copies([*weights, *self._statistics()]), self._before, strict=True)]
        self.saw("batchnorm", moves[len(weights) :])
        self.saw("weights", moves[: len(weights)])
        self.saw("averages", [now - then for now, then in zip(self._averages(), averages, strict=True)])


def severity(check: Check) -> float:
    if check.deviation is None or (check.deviation and not check.tolerance):
        return math.inf
    return check.deviation and check.deviation / (check.tolerance or 1)


def _judged(name: str, ours: list[Deviation], control: list[Deviation], rounding: float, statistic: int) -> Check:
    least = max(rounding, _METRIC_STEP * (name == "metrics"))
    spread = max((step[statistic] for step in control if math.isfinite(step[statistic])), default=0.0)
    tolerance = 0.0 if name == "batches" else MARGIN * max(least, spread)
    values = [step[statistic] for step in ours]
    if not all(map(math.isfinite, values)):
        return Check(name, "differs", None, tolerance, f"Its {name} have another shape, or no finite ratio to plain's.")
    found = max(values) if name == "batches" else median(values)
    reason = ("", "In the steadiest tenth of the tensors.")[statistic]
    return Check(
        name, "differs" if found > tolerance else "close" if any(values) else "equal", found, tolerance, reason
    )


def judge(ours: Recorder, control: Recorder) -> list[Check]:
    return [
        max((_judged(name, steps, control.deviations[name], control.rounding, each) for each in (0, 1)), key=severity)
        for name, steps in ours.deviations.items()
    ]

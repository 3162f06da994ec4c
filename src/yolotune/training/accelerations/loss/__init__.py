"""Ultralytics' losses with fixed shapes and no reads from the device, so that they can be recorded too."""

import contextlib
import math
import operator
import time
from typing import Any

import torch

from yolotune.training import workspace
from yolotune.training.accelerations import AS_PLANNED, Accelerator, Unavailable
from yolotune.training.accelerations.loss import labels, probe
from yolotune.training.accelerations.loss.grid import Grid
from yolotune.training.accelerations.loss.labels import MASK_ROWS, Capacity
from yolotune.training.accelerations.loss.whole import WholeLoss
from yolotune.training.compat import losses, models, shadowed
from yolotune.training.graphs import NotRecordable
from yolotune.training.graphs.shelf import Shelf, kernel_choices, shapes
from yolotune.training.trainer import Plain

_HEADROOM = 1.5  # a capacity, against the batch that first needed it. A judgement: padding costs time in every step.
_MOST_ENTRIES = 2**27  # labels times anchors, at about 20 bytes each. Ultralytics has its own way for more.


class Loss(Accelerator):
    recordable = same_forward = True

    def __init__(self, trainer: Any) -> None:
        super().__init__(trainer)
        self._shelf = Shelf(trainer)
        self._grids: dict[Any, Grid] = {}
        self._on_the_host: dict[str, tuple[Any, int, Any]] = {}
        self._settings: list[Any] = []
        self._known: tuple[losses.Criterion, tuple[float, float]] | None = None
        self._capacity = Capacity(0, 0)

    def unavailable(self) -> str | None:
        network = models.network(self.trainer)
        if self.trainer.device.type not in {"cuda", "cpu"}:
            return f"it does not run on {self.trainer.device.type}."
        if not hasattr(torch, "get_autocast_dtype"):
            return "it needs torch 2.4 or later."
        if not losses.has_stock_loss_method(network) or "loss" in vars(network):
            return "the model computes its loss in its own way."
        with shadowed(network, "criterion", getattr(network, "criterion", None)):  # the first step makes the real one
            return self._why_unknown(losses.criterion_of(network))

    @staticmethod
    def _why_unknown(criterion: Any) -> str | None:
        reason = None if losses.is_static(criterion) else losses.why_unknown(criterion)
        return reason and f"the loss is not Ultralytics' usual one: {reason}."

    def remark(self) -> str | None:
        return self._shelf.refusal

    def undo(self) -> None:
        self._shelf.clear()

    def preprocess_batch(self, plain: Plain, batch: Any) -> Any:
        """Keeps the labels as the loader gave them, where preprocessing does no more than send them to the device."""
        given = {name: batch[name] for name in labels.KEYS if name in batch and batch[name].device.type == "cpu"}
        lists = (
            {name: tensor.numpy() for name, tensor in given.items()} if models.only_sends_labels(self.trainer) else {}
        )
        batch = plain(batch)
        self._on_the_host = {name: (batch[name], batch[name]._version, values) for name, values in lists.items()}
        return batch

    def _list(self, name: str, tensor: Any) -> Any:
        sent, version, values = self._on_the_host.get(name, (None, 0, None))
        return values if sent is tensor and version == tensor._version else tensor.detach().cpu().numpy()

    def _grid(self, criterion: losses.Criterion, branch: losses.Branch) -> Grid:
        scores = branch.tensors["scores"]
        if (key := (branch.levels, criterion.strides, scores.dtype)) not in self._grids:
            self._grids[key] = Grid(branch.levels, criterion.strides, scores)
        return self._grids[key]

    def _follow(self, stock: Any, predictions: Any, batch: Any) -> tuple[losses.Criterion, tuple[float, float]]:
        """Checks the loss anew whenever a callback has changed more than its gains."""
        settings = [stock, *losses.settings_of(stock)]
        if self._known and len(settings) == len(self._settings) and all(map(operator.is_, settings, self._settings)):
            return self._known
        if reason := self._why_unknown(stock):
            raise Unavailable(reason)
        start, criterion = time.perf_counter(), losses.Criterion(stock)
        predicted = criterion.predicted(predictions)
        tiny = predicted and probe.tiny_box_rule(criterion, predictions, batch, self._grid(criterion, predicted[0]))
        if not tiny:
            raise Unavailable(f"the installed {type(criterion.first).__name__} computes something else.")
        self._shelf.clear()
        self._settings, self._known = settings, (criterion, tiny)
        workspace.of(self.trainer).recording_seconds += time.perf_counter() - start
        return self._known

    def _capacity_for(self, needs: Capacity) -> Capacity:
        """The smallest recorded one that holds the batch, or else one that holds all batches so far."""
        if recorded := [capacity for capacity, *_ in self._shelf.recordings if capacity.holds(needs)]:
            return min(recorded)  # type: ignore[no-any-return]
        if not self._capacity.holds(needs):
            rows, pairs = MASK_ROWS * math.ceil(_HEADROOM * needs.rows / MASK_ROWS), int(_HEADROOM * needs.pairs)
            self._capacity = Capacity(max(rows, self._capacity.rows), max(pairs, self._capacity.pairs))
        return self._capacity

    def _run(self, whole: WholeLoss, criterion: losses.Criterion) -> tuple[Any, Any]:
        shared = workspace.of(self.trainer)
        if shared.replayed:
            self._shelf.rest_on((shared.inventory.version, self.trainer.batch_size))
            inputs = whole.inputs(capacity := self._capacity_for(whole.needs))
            key = capacity, whole.grid, shapes(inputs), kernel_choices(self.trainer.device)
            if self._shelf.is_due(key):
                layers = [*criterion.flow.modules()] if criterion.flow is not None else []
                with contextlib.suppress(NotRecordable):
                    terms, logged = self._shelf.differentiable(key, whole.run, inputs, layers)(*inputs)
                    return terms.clone(), logged.clone()  # the trainer keeps them past the next replay
        return whole.run(*whole.inputs(whole.needs))

    def loss(self, plain: Plain, batch: Any, predictions: Any = None) -> Any:
        network = models.network(self.trainer)
        stock, self.aside = losses.criterion_of(network), None
        if losses.is_static(stock):
            return plain(batch, predictions)
        predictions = network.forward(batch["img"]) if predictions is None else predictions
        lists = {name: self._list(name, batch[name]) for name in labels.KEYS if name in batch}
        if torch.is_grad_enabled() and network.training and labels.are_usual(lists, len(batch["img"])):
            criterion, tiny = self._follow(stock, predictions, batch)
            predicted = criterion.predicted(predictions)
            assert predicted
            whole = WholeLoss(criterion, tiny, self._grid(criterion, predicted[0]), predicted, batch, lists)
            if 0 < whole.needs.rows * whole.grid.anchors * _HEADROOM <= _MOST_ENTRIES:
                terms, logged = self._run(whole, criterion)
                return terms, criterion.as_logged(logged)
        self.aside = AS_PLANNED
        return plain(batch, predictions)

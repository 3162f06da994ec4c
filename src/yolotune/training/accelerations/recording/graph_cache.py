"""The recordings of one part of a step, and the decision when to make another."""

import time
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import torch

from yolotune.training.accelerations.recording import NotRecordable, Pool, new_pool
from yolotune.training.accelerations.recording.differentiable import Recorded, Statics
from yolotune.training.accelerations.state import copies, workspace
from yolotune.training.accelerations.state.snapshot import Snapshot
from yolotune.training.trainer import CaptureFailed

T = TypeVar("T")
_MOST = 8  # recordings of one part. They share their activations' memory, but each keeps its inputs and outputs.
MOST_UNSAVED_STEPS = 150
"""A capture can end the process, so none is tried later than this after a checkpoint. At batch 1, accumulation puts
the second optimizer step at 128."""


def kernel_choices(device: Any) -> Hashable:
    """torch's switches that a recording freezes."""
    autocast = torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type)
    cudnn = tuple(getattr(torch.backends.cudnn, name) for name in ("enabled", "benchmark", "deterministic"))
    return autocast, cudnn, _tf32(), torch.are_deterministic_algorithms_enabled()


def _tf32() -> Hashable:
    """Once torch 2.9's own switch has been set, reading the older one raises."""
    if hasattr(torch.backends, "fp32_precision"):
        return torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.conv.fp32_precision
    return torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32


def shapes(tensors: Sequence[Any]) -> Hashable:
    return copies.layouts(tensors), tuple(tensor.requires_grad for tensor in tensors)


class GraphCache:
    """Work is recorded when it comes for the second time, so that what changes in every step is never recorded."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._frozen: Any = None
        self.postponed = False
        """Whether the latest work must wait for a checkpoint to be recorded."""
        self.refusal: str | None = None
        """Why the work cannot be recorded, once that has turned out."""
        self.clear()

    def clear(self) -> None:
        self.recordings: dict[Any, Any] = {}
        self._sightings: Counter[Hashable] = Counter()
        self._pool: Pool | None = None
        self._statics = Statics()

    def clear_if_changed(self, frozen: Any) -> None:
        """Forget every recording if `frozen`, which holds for all of them, has changed."""
        if frozen != self._frozen:
            self._frozen = frozen
            self.clear()

    def make_room(self) -> None:
        """Before work that is not recorded. Where both do not fit, recording again is cheaper than running out."""
        if self._pool and self._pool.crowds_the_device():
            workspace.of(self._trainer).forget_recordings()

    def is_due(self, key: Hashable) -> bool:
        """Whether the work is recorded, or should be now. Each call counts as one more time that it has come."""
        self.postponed = False
        if key in self.recordings:
            return True
        shared = workspace.of(self._trainer)
        self._sightings[key] += 1
        repeats = self._sightings[key] > 1
        wanted = repeats and not self.refusal and len(self.recordings) < _MOST
        self.postponed = wanted and shared.unsaved_steps > MOST_UNSAVED_STEPS
        return wanted and not self.postponed

    def get(self, key: Hashable, record: Callable[[Pool], T], written: Sequence[Any]) -> T:
        """`written` is what the work changes beside BatchNorm's statistics. Recording leaves it as it was."""
        if key not in self.recordings:
            shared, start = workspace.of(self._trainer), time.perf_counter()
            shared.clear_functions.add(self.clear)
            self._pool = self._pool or new_pool(self._trainer.device)
            before, values, version = Snapshot(self._trainer), copies.clones(written), shared.inventory.version
            try:
                recording = record(self._pool)
                if before.host_has_drawn():
                    raise NotRecordable("it draws random numbers on the CPU")
                if shared.inventory.refresh().version != version:
                    raise NotRecordable("a layer changes its own attributes in every step")
            except Exception as error:
                if isinstance(error, NotRecordable):
                    self.refusal = f"runs without a graph, because {error}."
                if not CaptureFailed.behind(error):
                    self.clear()
                    before.restore()
                    copies.copy_all(written, values)
                raise
            before.restore()
            copies.copy_all(written, values)
            self.recordings[key] = recording
            shared.recording_seconds += time.perf_counter() - start
        found: T = self.recordings[key]
        return found

    def differentiable(
        self, key: Hashable, function: Callable[..., Any], inputs: Sequence[Any], modules: Sequence[Any]
    ) -> Recorded:
        gradients = workspace.of(self._trainer).gradients()

        def record(pool: Pool) -> Recorded:
            return Recorded(function, inputs, modules, gradients, pool, self._statics)

        return self.get(key, record, [*gradients.flat.values()])

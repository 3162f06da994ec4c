"""Records a piece of work once, and replays it without Python: as a CUDA graph, or on a CPU with a stand-in.

A replay runs the same operators on the same addresses. Python values and branches stay as they were recorded.
"""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

T = TypeVar("T")
Replay = Callable[[], None]


class NotRecordable(Exception):
    """The work does something that a replay could not repeat. Nothing was harmed."""


class Pool(Protocol):
    """Memory that recordings share. A replay may overwrite what any later recording in its pool has returned."""

    def try_out(self, work: Callable[[], object]) -> None:
        """Run the work once without recording, so that libraries initialise. Raise `NotRecordable` if it is unfit."""

    def record(self, work: Callable[[], T]) -> tuple[T, Replay]:
        """Record the work, and return its result and a replay function.

        The work may or may not run, so what it writes is undefined until the first replay.
        """

    def crowds_the_device(self) -> bool:
        """Return whether unrecorded work of the same size would run out of memory beside all live pools."""


def new_pool(device: Any) -> Pool:
    from yolotune.training.accelerations.recording import cuda, tape

    return cuda.GraphPool(device) if device.type == "cuda" else tape.TapePool()

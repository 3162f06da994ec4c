"""Accelerations: faster ways to do the same training. This module defines their base class, `Accelerator`."""

import contextlib
from collections.abc import Sequence
from typing import Any

from yolotune.domain.errors import OUT_OF_MEMORY
from yolotune.domain.out_of_memory import is_out_of_memory
from yolotune.domain.trial import Check
from yolotune.knobs.declaration import FP32
from yolotune.training.accelerations.checks.audit import Audit, Differs
from yolotune.training.accelerations.state.pool import NotRecordable
from yolotune.training.compat import models
from yolotune.training.seams import shadowed
from yolotune.training.switch import Switch
from yolotune.training.trainer import Hook, Plain, chain
from yolotune.training.usercode.dependencies import Code, Dependencies

AS_PLANNED = ""
"""A `fallback_reason` for a step that is meant to run plainly, such as an epoch's last one. The user is not told."""


class Unavailable(Exception):
    """The acceleration cannot be used for this job. The message says why."""


def described(error: Exception) -> str:
    """Return the error as a reason to show to the user."""
    if isinstance(error, Unavailable | Differs):
        return str(error)
    if is_out_of_memory(error):
        return OUT_OF_MEMORY
    if isinstance(error, NotRecordable):
        return f"the step cannot be recorded, because {error}."
    return f"it raised {type(error).__name__}: {(str(error).strip().splitlines() or [''])[0][:200]}"


class Accelerator(Hook):
    """The base class of an acceleration: a hook that `guard.py` checks, counts and can turn off.

    If a method that wraps a part of training raises, the weights, the optimizer and the random state are restored, and
    that part runs again without it. `after_callbacks` may raise `Differs` or `Unavailable` to turn it off.
    """

    rehearsed = True
    """Whether it is checked on made-up steps before the run. If not, it has an `own_check` or audits real steps."""
    changes_pixels = False
    counted = "steps"
    """The unit in which its use is counted: "steps", "validations", "checkpoints", or that of its `own_counts`."""
    speeds_up_rehearsals = False
    """Whether both sides of the others' rehearsals use it, because they would take too long otherwise."""

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self.fallback_reason: str | None = None
        """Why it left its latest work to plain Ultralytics, or None if it did not. It stays on for later steps."""
        self.audit = Audit()
        self.dependencies = Dependencies(self.depends_on)

    def depends_on(self) -> list[Code]:
        """Return the code that it replaces, skips, repeats, freezes, caches or moves.

        The acceleration is turned off as soon as any of that code is the user's.
        """
        return []

    @staticmethod
    def building(trainer: Any) -> contextlib.AbstractContextManager[None]:
        """Return a block for the trainer to build each dataset in."""
        return contextlib.nullcontext()

    @staticmethod
    def attach(dataset: Any, mode: str) -> Switch | None:
        """Add its part to a new dataset and return a switch for the guard to turn, or raise `Unavailable`."""
        return None

    def remark(self) -> str | None:
        """Return any other message that the user should see once."""
        return None

    def is_stock(self) -> bool:
        """Return whether Ultralytics already does this for the trainer, so that there is nothing to install."""
        return False

    def unavailable(self) -> str | None:
        """Return why it cannot run for this trainer, or None if it can."""
        return None

    def rounding(self, images: Any) -> float:
        """Return the relative size of its rounding errors on such a batch. The control run moves weights by this."""
        return FP32

    def is_all_or_nothing(self, point: str) -> bool:
        """Return whether its next call at `point` changes nothing if it fails, and so needs no snapshot before it."""
        return False

    def own_check(self) -> Check | None:
        """Compare only what it changes with plain Ultralytics, before the run. The caller names the `Check`."""
        return None

    def install(self) -> None:
        """Make any change that lasts between steps. Leave nothing on the model that cannot be copied or pickled."""

    def undo(self) -> None:
        """Reverse `install`. This must also work after `install` has raised."""

    def finish(self) -> None:
        """Complete pending work and free resources. This is called however training ends."""

    def own_counts(self) -> tuple[int, int] | None:
        """Return how often it ran and fell back, if it counts that itself."""
        return None

    def in_effect(self) -> bool:
        return True

    def plain_batch(self, batch: Any) -> Any:
        """Return the batch in plain Ultralytics' form. Workers may have prepared it before this was turned off."""
        return batch


def accelerated(trainer: Any, accelerators: Sequence[Accelerator], forward: Plain, loss: Plain, inputs: Any) -> Any:
    """Run the model's `forward`, and the `loss` that it calls, wrapped in the accelerators."""
    with shadowed(models.network(trainer), "loss", chain(accelerators, "loss", trainer, loss)):
        return chain(accelerators, "forward", trainer, forward)(inputs)

"""Faster ways to do the same training, each in a module of its own, behind one interface."""

from collections.abc import Sequence
from typing import Any

from yolotune.domain.trial import Check
from yolotune.knobs.declaration import FP32
from yolotune.training.accelerations.checks.audit import Audit, Differs
from yolotune.training.accelerations.recording import NotRecordable
from yolotune.training.compat import models
from yolotune.training.seams import shadowed
from yolotune.training.switch import Switch
from yolotune.training.trainer import Hook, Plain, chain
from yolotune.training.usercode.dependencies import Code, Dependencies

AS_PLANNED = ""
"""A `fallback_reason` for a step that is meant to run plainly, such as an epoch's last one. The user is not told."""


class Unavailable(Exception):
    """It has turned out in a step that the acceleration is not for this job. The message says why."""


def described(error: Exception) -> str:
    if isinstance(error, Unavailable | Differs):
        return str(error)
    if isinstance(error, NotRecordable):
        return f"the step cannot be recorded, because {error}."
    return f"it raised {type(error).__name__}: {(str(error).strip().splitlines() or [''])[0][:200]}"


class Accelerator(Hook):
    """The code of one acceleration: a hook that `guard.py` checks, counts and can take out again.

    If a method that wraps a part of training raises, the weights, the optimizer and the random state are put back, and
    that part runs again without it. `after_callbacks` may raise `Differs` or `Unavailable` to turn it off.
    """

    rehearsed = True
    """Whether it is checked on made-up steps before the run. If not, it has an `own_check` or audits real steps."""
    changes_pixels = False
    counted = "steps"
    """Or "validations", or "checkpoints"."""

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self.fallback_reason: str | None = None
        """Why it has left its latest work to plain Ultralytics, while it stays on for later steps."""
        self.audit = Audit()
        self.dependencies = Dependencies(self.depends_on)

    def depends_on(self) -> list[Code]:
        """What it replaces, skips, repeats, freezes, caches or moves. It is off once any of that is the user's."""
        return []

    @staticmethod
    def attach(dataset: Any, mode: str) -> Switch | None:
        """Add its part to a dataset that has just been built, or raise `Unavailable`. The guard turns the switch."""
        return None

    def remark(self) -> str | None:
        """Anything else that the user should be told once."""
        return None

    def is_stock(self) -> bool:
        """Whether Ultralytics already does this for the trainer, so that there is nothing to install."""
        return False

    def unavailable(self) -> str | None:
        """Why it cannot run for this trainer."""
        return None

    def rounding(self, images: Any) -> float:
        """The relative size of its rounding errors on such a batch. The control moves every weight by so much."""
        return FP32

    def own_check(self) -> Check | None:
        """A comparison of just what it changes, before the run. The caller gives it its name."""
        return None

    def install(self) -> None:
        """Make any change that lasts between steps. Leave nothing on the model that cannot be copied or pickled."""

    def undo(self) -> None:
        """Must also work after `install` has raised."""

    def finish(self) -> None:
        """Training has ended, in whatever way."""

    def in_effect(self) -> bool:
        return True

    def plain_batch(self, batch: Any) -> Any:
        """As plain Ultralytics has it. Workers may have prepared one for it before it was turned off."""
        return batch


def accelerated(trainer: Any, accelerators: Sequence[Accelerator], forward: Plain, loss: Plain, inputs: Any) -> Any:
    """The model's `forward` inside the accelerators, and the `loss` that it calls."""
    with shadowed(models.network(trainer), "loss", chain(accelerators, "loss", trainer, loss)):
        return chain(accelerators, "forward", trainer, forward)(inputs)

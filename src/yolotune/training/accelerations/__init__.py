"""Faster ways to do the same training, each in a module of its own, behind one interface."""

from typing import Any

from yolotune.knobs.declaration import FP32
from yolotune.training.trainer import Plain


class Accelerator:
    """The code of one acceleration. Override what it changes; `guard.py` checks it, counts it and falls back.

    The methods with a `plain` wrap one part of training. Whatever they do to the weights, the optimizer or the random
    state before they raise is put back, and that part is then run again without them.
    """

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer

    def is_stock(self) -> bool:
        """Whether Ultralytics already does this for the trainer, so that there is nothing to install."""
        return False

    def unavailable(self) -> str | None:
        """Why it cannot run for this trainer."""
        return None

    def rounding(self, images: Any) -> float:
        """The relative size of its rounding errors on such a batch. The control moves every weight by so much."""
        return FP32

    def install(self) -> None:
        """Make any change that lasts between steps. Leave nothing on the model that cannot be copied or pickled."""

    def undo(self) -> None:
        """Must also work after `install` has raised."""

    def in_effect(self) -> bool:
        return True

    def preprocess_batch(self, plain: Plain, batch: Any) -> Any:
        return plain(batch)

    def forward(self, plain: Plain, inputs: Any) -> Any:
        """`inputs` is the batch, or only its images where the trainer computes the loss apart."""
        return plain(inputs)

    def optimizer_step(self, plain: Plain) -> Any:
        return plain()

    def validate(self, plain: Plain) -> Any:
        return plain()

    def save_model(self, plain: Plain) -> Any:
        return plain()

    def wraps(self, point: str) -> bool:
        return getattr(type(self), point) is not getattr(Accelerator, point)

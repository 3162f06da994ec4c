"""Skips the loss of YOLO26's one-to-many head. Validation computes it, and reports only the other head's."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from yolotune.training.accelerations.checks import compare
from yolotune.training.accelerations.checks.audit import Audit
from yolotune.training.compat import validation
from yolotune.training.seams import shadowed
from yolotune.training.trainer import Plain
from yolotune.training.usercode.dependencies import Code, Dependencies


class UnusedLoss:
    def __init__(self, trainer: Any) -> None:
        self._trainer, self._audit, self._differs = trainer, Audit(), False
        self._audit.on = True
        self._code = Dependencies(
            lambda: [Code(trainer.ema.ema, ["loss"]), Code(trainer.ema.ema.criterion, ["__call__"])]
        )
        self._caller = Dependencies(lambda: [Code(trainer.validator, ["__call__"], alone=True)])

    def _loss(self, branch: Any, plain: Plain, *args: Any, **options: Any) -> Any:
        with shadowed(branch, "loss", lambda *given: (0, None)):
            ours = plain(*args, **options)
        if not self._audit.is_due():
            return ours
        theirs = plain(*args, **options)
        self._differs = not compare.identical(ours[1], theirs[1])
        return theirs

    @contextlib.contextmanager
    def skipped(self) -> Iterator[None]:
        """Skip it for one batch."""
        branch = validation.unreported_loss(self._trainer)
        if branch is None or self._differs or self._code.users_code() or self._caller.users_code():
            yield
            return
        model = self._trainer.ema.ema
        with shadowed(model, "loss", functools.partial(self._loss, branch, model.loss)):
            yield

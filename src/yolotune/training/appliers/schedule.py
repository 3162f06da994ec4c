"""Applies the knob that says which epochs are validated."""

from typing import Any

from yolotune.training import ranks
from yolotune.training.appliers import Applier
from yolotune.training.compat import loaders
from yolotune.training.trainer import Plain, is_trial

_EVERY = "_yolotune_val_every"


class ValEvery(Applier):
    def created(self, trainer: Any) -> None:
        setattr(trainer, _EVERY, self.settings.get("val_every"))

    def validate(self, trainer: Any, plain: Plain) -> Any:
        """Validate only when it is due.

        A skipped epoch has no fitness, so it is never the best and never stops the run.
        """
        number = trainer.epoch + 1
        at_an_end = trainer.epoch == trainer.start_epoch or number >= trainer.epochs or trainer.stop
        diverged = not trainer.loss.isfinite()  # some releases recover from that only if the fitness shows it too
        due = bool(at_an_end or diverged or number % getattr(trainer, _EVERY) == 0 or is_trial(trainer))
        if ranks.slowest(due)[0] if loaders.is_sharded(trainer.test_loader) else due:  # each rank has its own clock
            return plain()
        return trainer.metrics, None

    def read_back(self, trainer: Any) -> Any:
        return getattr(trainer, _EVERY, None)

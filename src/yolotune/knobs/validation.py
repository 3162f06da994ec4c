"""Declares the knob for how often the model is validated."""

import math

from yolotune.domain.job import Context
from yolotune.domain.settings import Settings
from yolotune.knobs.declaration import Cost, Knob


def validated_share(context: Context, settings: Settings) -> float:
    """Return the share of the epochs that are validated. The first and the last always are."""
    every, epochs = settings.get("val_every") or 1, context.job.epochs
    return min(1.0, (1 + math.ceil(epochs / every)) / epochs) if every > 1 else 1.0


VAL_EVERY = Knob(
    "val_every",
    "validation",
    "nothing",
    "yolotune.training.appliers.schedule:ValEvery",
    lambda c, s, o: [None],  # it changes the results, so only the user can ask for it
    least=1,
    cost=Cost(spread=0.0),
    relieves={},
    learning=lambda c, s: (
        f"The weights learn the same, but best.pt and early stopping see only the first epoch, the last, and one in "
        f"{s.get('val_every')}. In between, results.csv repeats the latest metrics."
    ),
    words=lambda s: f"validating one epoch in {s.get('val_every')}",
)

"""The one knob through which the accelerations enter the search: all that are on offer, or none."""

import math
from collections.abc import Sequence

from yolotune.domain.job import Context
from yolotune.domain.options import Options
from yolotune.domain.settings import Settings
from yolotune.knobs.declaration import ANY_CAUSE, Acceleration, Knob

# To fall back, a step keeps a copy of the weights, gradients, EMA and two optimizer moments, at 4 bytes each.
_COPY_BYTES = 20


def bundle(accelerations: Sequence[Acceleration]) -> Knob:
    bundled = [each for each in accelerations if each.setting is None]

    def chosen(settings: Settings) -> list[Acceleration]:
        return [each for each in bundled if each.is_on(settings)]

    def values(context: Context, settings: Settings, options: Options) -> list[tuple[str, ...]]:
        names = tuple(a.name for a in bundled if options.allows(a.name) and a.offered(context, settings))
        return [(), names] if names else [()]

    def device_bytes(context: Context, settings: Settings) -> float:
        copies = _COPY_BYTES * context.parameters * any(each.is_on(settings) for each in accelerations)
        return copies + sum(each.device_bytes(context, settings) for each in chosen(settings))

    return Knob(
        "accelerations",
        "device",
        "model",
        "yolotune.training.appliers.model:Accelerations",
        values,
        per_device=True,
        always_compared=lambda settings: True,
        speed=lambda c, s: math.prod(each.speed(c, s) for each in chosen(s)),
        prior_spread=0.1 if bundled else 0.0,
        setup_seconds=lambda c, s: sum(each.setup_seconds(c, s) for each in chosen(s)),
        device_bytes=device_bytes,
        relieves={ANY_CAUSE: 0, "gpu_oom": 0, "host_oom": 0, "bad_loss": 0},
        learning=lambda c, s: " ".join(each.learning for each in chosen(s) if each.learning) or None,
        note=lambda c, s: " ".join(dict.fromkeys(filter(None, (each.note(c, s) for each in chosen(s))))) or None,
    )

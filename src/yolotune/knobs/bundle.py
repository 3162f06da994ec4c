"""Builds the knob that bundles the accelerations for the search: all that are offered, or none.

If an acceleration moves work to the device, there is a third value: all the others.
"""

import math
from collections.abc import Sequence

from yolotune.domain.job import Context
from yolotune.domain.options import Options, admits
from yolotune.domain.settings import Settings
from yolotune.knobs.costs.images import ImageCosts
from yolotune.knobs.declaration import ANY_CAUSE, Acceleration, Cost, Knob

# To fall back, a step keeps a copy of the weights, gradients, EMA and two optimizer moments, at 4 bytes each.
_COPY_BYTES = 20


def bundle(accelerations: Sequence[Acceleration]) -> Knob:
    bundled = [each for each in accelerations if each.setting is None]

    def chosen(settings: Settings) -> list[Acceleration]:
        return [each for each in bundled if each.is_on(settings)]

    def values(context: Context, settings: Settings, options: Options) -> list[tuple[str, ...]]:
        admitted = (each for each in bundled if admits(options.allow, each.level))
        offered = [each for each in admitted if options.allows(each.name) and each.offered(context, settings)]
        choices = offered, [each for each in offered if not each.moves_work]
        return list(dict.fromkeys([(), *(tuple(each.name for each in choice) for choice in choices)]))

    def still_possible(context: Context, settings: Settings, moved: str) -> tuple[str, ...]:
        needs = ((each.name, knob, value) for each in chosen(settings) for knob, value in each.needs.items())
        lost = {name for name, knob, value in needs if moved in {knob, "accelerations"} and settings.get(knob) != value}
        return tuple(name for name in settings.accelerations if name not in lost)

    def images(context: Context, settings: Settings, found: ImageCosts) -> ImageCosts:
        for each in chosen(settings):
            found = each.cost.images(context, settings, found) if each.cost.images else found
        return found

    def device_bytes(context: Context, settings: Settings) -> float:
        copies = _COPY_BYTES * context.parameters * any(each.in_step and each.is_on(settings) for each in accelerations)
        return copies + sum(each.cost.device_bytes(context, settings) for each in chosen(settings))

    return Knob(
        "accelerations",
        "device",
        "model",
        "yolotune.training.appliers.model:Accelerations",
        values,
        level="nothing",
        follows=still_possible,
        per_device=True,
        cost=Cost(
            images=images,
            validation=lambda c, s: math.prod(each.cost.validation(c, s) for each in chosen(s)),
            device=lambda c, s: math.prod(each.cost.device(c, s) for each in chosen(s)),
            spread=0.1 if bundled else 0.0,
            setup_seconds=lambda c, s: sum(each.cost.setup_seconds(c, s) for each in chosen(s)),
            device_bytes=device_bytes,
        ),
        relieves={ANY_CAUSE: 0, "gpu_oom": 0, "host_oom": 0, "bad_loss": 0},
        words=lambda s: f"accelerations: {', '.join(s.accelerations) or 'none'}",
        learning=lambda c, s: " ".join(each.learning for each in chosen(s) if each.learning) or None,
        note=lambda c, s: " ".join(dict.fromkeys(filter(None, (each.note(c, s) for each in chosen(s))))) or None,
    )

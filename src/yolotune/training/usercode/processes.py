"""Decides whether it is safe for the user's code to add processes that plain Ultralytics would not start.

A loader worker has its own copy of the dataset, so it misses later changes in the trainer's process. A new rank lacks
whatever the script has set. User code may depend on either, so no processes are added when there is any.
"""

import multiprocessing
import threading
from typing import Any

from yolotune.inputs import upstream
from yolotune.training.usercode import origin, patches

CONSENT = "yolotune_may_add_processes"
"""A trainer class sets this to True if all of the job's code works in any process."""
_LAYERS = ("ultralytics.nn", "torch.nn")


def own_callbacks(model: Any) -> dict[str, list[Any]]:
    """Return the user's callbacks by event, without Ultralytics' defaults and trackers."""
    own = {
        event: [f for f in listed if origin.package(f) != "ultralytics"] for event, listed in model.callbacks.items()
    }
    return {event: listed for event, listed in own.items() if listed}


def _users_code(model: Any, trainer: Any) -> dict[str, str | None]:
    found = [patch for patch in patches.find() if origin.is_outside(patch.value)]
    named = [(patch.module.startswith(_LAYERS), f"the script's {'.'.join(patch.path)}") for patch in found]
    layers = (f"the layer {type(layer).__name__}" for layer in model.model.modules() if origin.is_outside(layer))
    anywhere = (
        *(f"the trainer {each.__name__}" for each in filter(None, [trainer]) if origin.is_outside(each)),
        *(f"a callback for {event}" for event in own_callbacks(model)),
        *(name for is_layer, name in named if not is_layer),
        *["this fork's data or training code"] * upstream.is_changed("data/", "engine/trainer.py"),
    )
    return {
        "workers": next(iter(anywhere), None),
        "ranks": next(iter((*anywhere, *(name for _, name in named), *layers)), None),
    }


def with_state_of_its_own(model: Any, trainer: Any) -> list[str]:
    """Name the user's code that runs during training. It may count or remember what a run's state does not hold."""
    callbacks = (each for listed in own_callbacks(model).values() for each in listed)
    found = [
        *(f"the callback {getattr(origin.bare(each), '__name__', type(each).__name__)}" for each in callbacks),
        *[f"the trainer {trainer.__name__}"] * origin.is_outside(trainer),
        *(f"the patch of {'.'.join(patch.path)}" for patch in patches.find() if origin.is_outside(patch.value)),
        *(f"the layer {type(layer).__name__}" for layer in model.model.modules() if origin.is_outside(layer)),
    ]
    return list(dict.fromkeys(found))


def refusals(model: Any, trainer: Any) -> dict[str, str]:
    """Return the reasons why no `workers` or `ranks` may be added, by knob name."""
    code = {} if getattr(trainer, CONSENT, False) else _users_code(model, trainer)
    found = {name: f"{what} might not work the same in other processes" for name, what in code.items() if what}
    if multiprocessing.current_process().daemon:
        found["workers"] = "this is a daemonic process, which may start none"
    if threading.current_thread() is not threading.main_thread():
        found["ranks"] = "being a rank would affect the trainings of other threads"
    return found

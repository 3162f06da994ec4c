"""Whether the user's code can bear processes that plain Ultralytics would not start.

A loader worker has a copy of the dataset, which nothing that the trainer's process does later can reach. A rank starts
empty, and so lacks whatever the script has set. Code of the user's may depend on either, so with any there is none.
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
    """Without Ultralytics' defaults and trackers."""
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


def refusals(model: Any, trainer: Any) -> dict[str, str]:
    """For `workers` and `ranks`, why none may be added."""
    code = {} if getattr(trainer, CONSENT, False) else _users_code(model, trainer)
    found = {name: f"{what} might not work the same in other processes" for name, what in code.items() if what}
    if multiprocessing.current_process().daemon:
        found["workers"] = "this is a daemonic process, which may start none"
    if threading.current_thread() is not threading.main_thread():
        found["ranks"] = "being a rank would affect the trainings of other threads"
    return found

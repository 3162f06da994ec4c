"""Stands in for `Model.train` and `Model.tune`, from the moment that the program has imported them."""

import functools
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from yolotune.api.run.run_options import RunOptions
from yolotune.domain.errors import InputError
from yolotune.domain.messages import say
from yolotune.domain.options import level
from yolotune.domain.result import Result
from yolotune.domain.units import parse_duration

_RELEASES = ">=8.3.200,<8.5"
_options: RunOptions | None = None
calls = 0
"""How many have been seen."""


def _ready() -> Any:
    """The module that carries out a call. It cannot load with every Ultralytics that a program may bring."""
    from packaging.specifiers import SpecifierSet

    global calls
    calls += 1
    try:
        if not SpecifierSet(_RELEASES).contains(version := sys.modules["ultralytics"].__version__, prereleases=True):
            raise ImportError(f"it is {version}, and {_RELEASES} is needed")
        from yolotune.api.run import call
    except (ImportError, AttributeError, ValueError) as error:
        say(f"Training as written: yolotune cannot work with this Ultralytics ({error}).")
        return None
    return call


def _stand_in(module: ModuleType) -> None:
    plain_train, plain_tune = module.Model.train, module.Model.tune

    @functools.wraps(plain_train)
    def train(model: Any, /, trainer: Any = None, **args: Any) -> Any:
        if isinstance(trainer, bool):  # torch's own `train(mode)`, from a module that holds this one
            return plain_train(model, trainer, **args)
        if not (call := _ready()):
            return plain_train(model, trainer, **args)
        return call.train(functools.partial(plain_train, model), model, trainer, args, _options)

    @functools.wraps(plain_tune)
    def tune(model: Any, /, *args: Any, **options: Any) -> Any:
        if not (call := _ready()):
            return plain_tune(model, *args, **options)
        return call.tune(functools.partial(plain_tune, model), model, args, options, _options)

    module.Model.train, module.Model.tune = train, tune


def intercept(options: RunOptions) -> None:
    """Nothing is imported now, so the program can still set variables and choose its own copy of Ultralytics."""
    import wrapt

    global _options
    first, _options = _options is None, options
    if first:
        wrapt.register_post_import_hook(_stand_in, "ultralytics.engine.model")


def checked(
    plan: str | Path | Result | None, budget: str | float | None, fresh: bool, allow: str | None
) -> dict[str, Any]:
    """As `RunOptions` holds them. What a plan file says is checked later, against the program's own Ultralytics."""
    from yolotune.inputs.yaml_file import read_mapping

    if plan is not None and (budget is not None or fresh):
        raise InputError("A given plan is not tuned again.", "Drop the plan, or drop --budget and --fresh.")
    if isinstance(plan, str | Path):
        read_mapping(plan := Path(plan).expanduser().absolute(), may_be_empty=True)
    seconds = None if budget is None else parse_duration(str(budget), "--budget")
    allowed = level(allow, "rounding" if plan is None else "settings")  # to pass a plan is to consent to its settings
    return {"plan": plan, "budget": seconds, "fresh": fresh, "allow": allowed}


def enable(
    plan: str | Path | Result | None = None,
    *,
    budget: str | float | None = None,
    fresh: bool = False,
    allow: str | None = None,
) -> None:
    """From this line on, `model.train(...)` is tuned, or finds its stored plan. Later calls get the same plan.

    The arguments are those of `yolotune run`. `plan` may also be what `sweep` has returned.
    """
    if "YOLOTUNE_SCRATCH" in os.environ:  # a trial has imported the module with this line
        return
    if (
        _options is None or plan is not None or budget is not None or fresh or allow is not None
    ):  # a bare call leaves `run`'s options alone
        intercept(RunOptions(lambda file: f"yolotune.enable({str(file)!r})", **checked(plan, budget, fresh, allow)))

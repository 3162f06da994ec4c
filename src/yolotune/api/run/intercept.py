"""Replaces `Model.train` and `Model.tune` with wrappers as soon as the program imports them."""

import functools
import os
import sys
from dataclasses import replace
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
"""The number of calls intercepted so far."""


def _load_call_module() -> Any:
    """Count a call and return the `call` module, or None if it cannot work with the program's Ultralytics."""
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


def _patch_model_class(module: ModuleType) -> None:
    plain_train, plain_tune = module.Model.train, module.Model.tune

    @functools.wraps(plain_train)
    def train(model: Any, /, trainer: Any = None, **args: Any) -> Any:
        if isinstance(trainer, bool):  # torch's `train(mode)`, called by a parent module
            return plain_train(model, trainer, **args)
        if not (call := _load_call_module()):
            return plain_train(model, trainer, **args)
        return call.train(functools.partial(plain_train, model), model, trainer, args, _options)

    @functools.wraps(plain_tune)
    def tune(model: Any, /, *args: Any, **options: Any) -> Any:
        if not (call := _load_call_module()):
            return plain_tune(model, *args, **options)
        return call.tune(functools.partial(plain_tune, model), model, args, options, _options)

    module.Model.train, module.Model.tune = train, tune


def intercept(options: RunOptions) -> None:
    """Set the options, and patch Ultralytics once the program imports it.

    Ultralytics is not imported here, so the program can still set environment variables and choose its own copy.
    """
    import wrapt

    global _options
    first, _options = _options is None, options
    if first:
        wrapt.register_post_import_hook(_patch_model_class, "ultralytics.engine.model")


def checked(
    plan: str | Path | Result | None, budget: str | float | None, fresh: bool, allow: str | None
) -> dict[str, Any]:
    """Validate the options and return them as keyword arguments for `RunOptions`.

    A plan file's contents are checked later, against the program's own Ultralytics.
    """
    from yolotune.inputs.yaml_file import read_mapping

    if plan is not None and (budget is not None or fresh):
        raise InputError("A given plan is not tuned again.", "Drop the plan, or drop --budget and --fresh.")
    if isinstance(plan, str | Path):
        read_mapping(plan := Path(plan).expanduser().absolute(), may_be_empty=True)
    seconds = None if budget is None else parse_duration(str(budget), "--budget")
    allowed = level(allow, "rounding" if plan is None else "settings")  # passing a plan allows its settings
    return {"plan": plan, "budget": seconds, "fresh": fresh, "allow": allowed}


def enable(
    plan: str | Path | Result | None = None,
    *,
    budget: str | float | None = None,
    fresh: bool = False,
    allow: str | None = None,
    resume: bool = False,
) -> None:
    """Speed up every later `model.train(...)` call. The first is tuned or uses a cached plan; the rest reuse that plan.

    The arguments are those of `yolotune run`. `plan` may also be a result from `sweep`.
    """
    if "YOLOTUNE_SCRATCH" in os.environ:  # we are in a trial, which has imported the user's module
        return
    # A call without arguments keeps the options that are already set, such as those of `yolotune run`.
    if _options is None or plan is not None or budget is not None or fresh or allow is not None:
        options = RunOptions(lambda file: f"yolotune.enable({str(file)!r})", **checked(plan, budget, fresh, allow))
        intercept(replace(options, is_a_script=True, resume=bool(_options and _options.resume)))
    if resume and _options:
        intercept(replace(_options, resume=True))

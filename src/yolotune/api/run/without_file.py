"""Runs `yolotune train key=value ...` without a config or plan, as a drop-in replacement for `yolo train`."""

import functools
from dataclasses import replace
from typing import Any

from yolotune.api.run.run_options import RunOptions
from yolotune.api.train import launch
from yolotune.domain.errors import InputError
from yolotune.domain.options import AUTO
from yolotune.inputs.arguments import build_job
from yolotune.inputs.checks import check_args


def train(args: dict[str, Any], options: RunOptions) -> Any:
    args = dict(args)
    custom = args.pop("trainer", None)
    args = {key: value for key, value in check_args(args).items() if key != "mode"}
    if args.get("resume") and args["resume"] != AUTO:
        return launch(None, None, custom, None, args)
    job = build_job(None, {key: value for key, value in args.items() if key != "resume"})
    if not job.data:
        raise InputError("No dataset was given.", "Add data=data.yaml, or name a config or a plan.")

    from yolotune.api.run import call
    from yolotune.training.compat import environment
    from yolotune.training.run.launcher import load_model
    from yolotune.training.usercode import carry

    environment.check_accepted(args)
    trainer = carry.custom_trainer(str(custom)) if custom else None
    model = load_model(job.model, args.get("task"))
    rest = {key: value for key, value in args.items() if key not in {"model", "task"}}
    return call.train(
        functools.partial(type(model).train, model), model, trainer, rest, replace(options, trainer=custom)
    )

"""Checks that a plan trains as plain Ultralytics does: `yolotune verify`, and the same from Python."""

import os
from typing import Any

from yolotune import knobs
from yolotune.api.start.prepare import job_arguments, trainer_name
from yolotune.api.start.trials import pack_user_code, set_up_trials
from yolotune.domain.errors import InputError
from yolotune.domain.job import Context
from yolotune.domain.options import Options
from yolotune.domain.result import Verification
from yolotune.domain.settings import Settings
from yolotune.inputs.arguments import build_job
from yolotune.inputs.resolve import on_machine, resolve
from yolotune.knobs.costs import rules
from yolotune.probe import probe_machine
from yolotune.report.progress import Progress
from yolotune.store import plans
from yolotune.store.plans import Source
from yolotune.tuning.search.space import baseline_settings


def _in_one_process(context: Context, settings: Settings) -> Settings:
    """Return the settings for one rank's share of the work, reading the dataset's original images."""
    batch = settings.rank_batch if settings.batch > 0 else rules.job_batch(context)
    others = (knob for knob in knobs.IMAGE_KNOBS if not (knob.only_rounds or knob.is_stock(context, settings)))
    copies = {knob.name: knob.default for knob in others}
    return settings.but(ranks=1, batch=batch, **copies)


def verify(file: Source, *, progress: Progress | None = None, **args: Any) -> Verification:
    """Train a few batches with the plan and with plain Ultralytics, and compare them. `args` override the file's."""
    notes: list[str] = []
    model, trainer = args.get("model"), args.pop("trainer", None)
    stored, name = plans.stored(file, notes.append)
    resolved = on_machine(resolve(stored, job_arguments(args)), probe_machine(), os.environ)
    plan = resolved.plan
    if not (plan.train.get("data") and plan.train.get("model")):
        raise InputError("The file names no model or no data.", "Add model=... and data=... after it.")
    trainer = trainer or plan.trainer
    job = build_job(None, {key: value for key, value in plan.train.items() if key != "resume"}, trainer_name(trainer))
    with set_up_trials(job, Options(), progress or Progress(), carried=pack_user_code(model, trainer, job)) as setup:
        asked = plan.settings or baseline_settings(setup.context)
        settings = _in_one_process(setup.context, asked)
        checks = setup.supervisor.verify(settings)
    notes += [*resolved.lines(name), *setup.notes]
    if left_out := [f"{name}={value}" for name, value in asked.differences(settings).items() if name != "batch"]:
        notes.append(f"Not compared, because by design it changes what a step sees: {', '.join(left_out)}.")
    return Verification(checks, tuple(notes))

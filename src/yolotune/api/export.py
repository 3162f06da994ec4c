"""`yolotune export`: turns a config or a plan into a command or a script."""

import contextlib
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

from yolotune import knobs
from yolotune.advice.recommend import estimated_conditions, recommendation, starting_settings
from yolotune.api.start.other_machine import OtherMachine
from yolotune.dataset import archives, layout
from yolotune.domain.errors import InputError
from yolotune.domain.result import Plan
from yolotune.inputs import paths
from yolotune.inputs.arguments import job_of
from yolotune.inputs.resolve import resolve, with_arguments
from yolotune.report.export import FORMS, Export
from yolotune.store.plans import read_stored


def _for_other_machine(stored: Plan, given: dict[str, Any], other: OtherMachine) -> Plan:
    """Return a config for the other machine.

    Settings that a sweep or `recommend` chose hold only for their own machine, so they are estimated anew. Those that
    the user wrote or gave stay.
    """
    plan, by_hand = resolve(stored, given).plan, stored.measured.cpus is None
    kept = {key: value for key, value in plan.train.items() if by_hand or key not in knobs.ARGUMENTS}
    job = job_of(kept | (stored.measured.own or {}) | given)
    try:
        context = other.context(job)
    except InputError:  # perhaps only the other machine has the dataset; any other fault is raised again
        context = replace(other, data_there=other.data_there or job.data).context(replace(job, data=None))
    settings = starting_settings(context) if by_hand else recommendation(context).settings
    args = knobs.ultralytics_args(context.job, settings) | {key: given[key] for key in given.keys() - {"data"}}
    settings = with_arguments(settings, args)
    trainer, unsaved = plan.trainer or plan.measured.trainer, plan.measured.unsaved
    return Plan(args, measured=replace(estimated_conditions(context, settings), trainer=trainer, unsaved=unsaved))


def _with_its_folders(export: Export) -> Export:
    """Find the files that the job reads here, so that a container gets them at the same paths."""
    plan, job = export.plan, job_of(export.plan.train)
    with contextlib.suppress(InputError):
        if job.data and not (archives.is_archive(Path(job.data)) or archives.is_ndjson(Path(job.data))):
            found = layout.of_job(job)
            outside = (str(place) for place in (*found.places, found.data) if not place.is_relative_to(found.root))
            folders = tuple(dict.fromkeys((str(found.root), *outside, *plan.measured.folders)))
            export = replace(export, plan=replace(plan, measured=replace(plan.measured, folders=folders)))
            export = replace(export, workdir=found.relative_to)
            return export.but(paths.with_weights_found(plan.train) | {"data": str(found.data)})
    return export


def export(file: Path, form: str, args: dict[str, Any], other: OtherMachine) -> str:
    stored = read_stored(file)
    if form not in FORMS:
        raise InputError(f"{form!r} is not a form to export to.", f"Choose among {', '.join(FORMS)}.")
    resolved = resolve(stored, args)
    found = Export(resolved.plan, file.absolute(), resolved.given)
    if other.is_described:
        plan = _for_other_machine(stored, resolved.given, other)
        found = Export(plan, None, notes=(f"Estimated for {other.described().label}, not measured.", *other.notes))
    elif other.data_there:
        found = found.but({"data": str(other.data_there)})
    if data := other.data_there or resolved.given.get("data"):  # the measured folders are another dataset's
        there = PurePosixPath(data)
        folders = (str(there.parent if there.suffix else there),) * there.is_absolute()
        found = replace(found, plan=replace(found.plan, measured=replace(found.plan.measured, folders=folders)))
    return FORMS[form](_with_its_folders(found) if form == "docker" and not other.data_there else found) + "\n"

"""`yolotune export`: turns a config or a plan into a command or a script."""

import contextlib
import platform
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

from yolotune import knobs
from yolotune.advice.recommend import estimated_conditions, recommendation, starting_settings
from yolotune.api.start.other_machine import OtherMachine
from yolotune.dataset import archives, layout
from yolotune.domain.errors import InputError
from yolotune.domain.job import Context, Job
from yolotune.domain.options import HEADROOM
from yolotune.domain.result import Plan
from yolotune.domain.settings import MAIN_KNOBS
from yolotune.inputs import paths
from yolotune.inputs.arguments import job_of
from yolotune.inputs.resolve import Resolved, resolve, with_arguments
from yolotune.report.export import FORMS, Export, gpus_of
from yolotune.store.plans import read_stored
from yolotune.tuning.predict import footprint

_SIZE_OF_THE_JOB = {"model", "data", "imgsz", "batch", "workers", "cache", "amp", "device", "fraction"}
_FILES = {".yaml", ".yml", ".ndjson", ".zip", ".tar", ".gz"}


def _context_there(job: Job, other: OtherMachine, may_be_missing: bool) -> tuple[Context, list[str]]:
    try:
        return other.context(job), []
    except InputError:  # perhaps only the other machine has the dataset; any other fault is raised again
        if not may_be_missing:
            raise
    context = replace(other, data_there=other.data_there or job.data).context(replace(job, data=None))
    return context, ["The dataset is not here, so its size is unknown. Give a copy as data=, with --data-there."]


def _for_other_machine(stored: Plan, resolved: Resolved, other: OtherMachine) -> Export:
    """Return a config for the other machine.

    Settings that a sweep or `recommend` chose hold only for their own machine, so they are estimated anew. Those that
    the user wrote or gave stay.
    """
    plan, given, by_hand = resolved.plan, resolved.given, stored.measured.cpus is None
    if gpus_of(plan) and not (other.names_its_gpus or other.described().gpus):
        raise InputError("The job uses a GPU, and the description names none.", "Add --gpu or --machine, or --gpus 0.")
    kept = {key: value for key, value in plan.train.items() if by_hand or key not in knobs.ARGUMENTS} | given
    job = job_of((stored.measured.own or {}) | kept)
    context, notes = _context_there(job, other, may_be_missing=not (other.data_there and "data" in given))
    settings = starting_settings(context) if by_hand else recommendation(context).settings
    args = knobs.ultralytics_args(context.job, settings) | {key: kept[key] for key in kept.keys() & knobs.ARGUMENTS}
    sized = with_arguments(settings, args | {"device": None})
    sized = sized if sized.batch > 0 else sized.but(batch=settings.batch)
    anew = [
        f"{key}={args[key]} (was {plan.train[key]})"
        for key in MAIN_KNOBS
        if plan.train.get(key, args[key]) != args[key]
    ]
    notes += [f"Estimated anew: {', '.join(anew)}."] * bool(anew)
    if misfit := footprint.misfit(context, sized, HEADROOM):
        notes.append(f"Warning: by estimate this job does not fit there: {misfit[1]}.")
    trainer, unsaved = plan.trainer or plan.measured.trainer, plan.measured.unsaved
    config = Plan(args, measured=replace(estimated_conditions(context, sized), trainer=trainer, unsaved=unsaved))
    said = (f"Estimated for {context.machine.label}, not measured.", *other.notes(context), *notes)
    return Export(config, None, notes=said, system=context.machine.system if other.machine else platform.system())


def _as_overridden(resolved: Resolved, file: Path) -> Export:
    """Return the file's own job. Its limits of memory and time do not hold for a job of another size."""
    plan, notes = resolved.plan, resolved.remarks
    if (resized := sorted(resolved.overridden.keys() & _SIZE_OF_THE_JOB)) and plan.measured.ram_bytes:
        plan = replace(plan, measured=replace(plan.measured, ram_bytes=None, shm_bytes=None, job_seconds=None))
        notes += (
            f"The file's settings, memory and time were found for another {', '.join(resized)}, so no limits are set.",
        )
    return Export(plan, file.absolute(), resolved.given, notes)


def _with_data_at(export: Export, data: str) -> Export:
    """Mount the folder of this dataset, in place of those that were measured."""
    there = PurePosixPath(data)
    folder = there.parent if there.suffix.lower() in _FILES and there.parent.name else there
    measured = replace(export.plan.measured, folders=(str(folder),) * there.is_absolute())
    return replace(export, plan=replace(export.plan, measured=measured))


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
    if form == "docker" and other.data_there and not PurePosixPath(other.data_there).is_absolute():
        raise InputError(f"Docker cannot mount {other.data_there}.", "Give --data-there as a path that starts with /.")
    found = _for_other_machine(stored, resolved, other) if other.is_described else _as_overridden(resolved, file)
    if other.data_there:
        found = _with_data_at(found.but({"data": str(other.data_there)}), str(other.data_there))
    elif data := resolved.given.get("data"):
        found = _with_data_at(found, str(data))
    return FORMS[form](_with_its_folders(found) if form == "docker" and not other.data_there else found) + "\n"

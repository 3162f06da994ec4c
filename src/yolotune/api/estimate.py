"""Times several models and image sizes briefly: `yolotune estimate`, and the same from Python."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from yolotune.advice.forecast import completed, from_arithmetic
from yolotune.api.start.other_machine import OtherMachine
from yolotune.api.start.prepare import job_arguments
from yolotune.api.start.trials import remember_timing, set_up_trials
from yolotune.domain.errors import InputError
from yolotune.domain.forecast import Forecast, JobForecast
from yolotune.domain.job import Job
from yolotune.domain.options import Options
from yolotune.domain.units import parse_duration
from yolotune.inputs.arguments import build_job
from yolotune.inputs.checks import parse_value
from yolotune.report.notebook import default_progress
from yolotune.report.progress import Progress, reported
from yolotune.tuning.measure.children import trial_pool
from yolotune.tuning.search.quick_estimate import quick_estimate

# The budget is per job. It is only a timeout, for a job that has gone wrong.
_OPTIONS = Options(budget=900, window=2.0, max_pairs=0)


def _listed(given: Any, option: str) -> list[Any]:
    if isinstance(given, str) and not Path(given).is_file():
        given = [word.strip() for word in given.split(",") if word.strip()]
    if not (values := list(given) if isinstance(given, list | tuple) else [given]):
        raise InputError(f"{option} lists nothing.", "Write it like --model yolo11n.pt,yolo11s.pt --imgsz 320,640.")
    return values


def _jobs(data: str | Path | None, models: Any, sizes: Any, args: dict[str, Any]) -> list[Job]:
    """Build a job for each model and image size, so that all are validated before any is timed."""
    jobs: list[Job] = []
    for model in _listed(args.get("model") if models is None else models, "--model"):
        for size in _listed(args.get("imgsz") if sizes is None else sizes, "--imgsz"):
            typed = job_arguments(args, model=model, imgsz=parse_value(size) if isinstance(size, str) else size)
            if (job := build_job(data, typed)) not in jobs:
                jobs.append(job)
    if jobs[0].data is None:
        raise InputError("No dataset was given.", "Name a data.yaml.")
    return jobs


def estimate_jobs(
    data: str | Path | None = None,
    *,
    model: str | Path | Sequence[str | Path] | None = None,
    imgsz: str | int | Sequence[int] | None = None,
    epochs: int | None = None,
    device: str | int | Sequence[int] | None = None,
    args: dict[str, Any] | None = None,
    deadline: str | float | None = None,
    download: bool = False,
    progress: Progress | None = None,
    machine: str | Path | None = None,
    cpus: int | None = None,
    ram: str | None = None,
    shm: str | None = None,
    gpus: int | None = None,
    gpu: str | None = None,
    gpu_memory: str | None = None,
    data_there: str | Path | None = None,
) -> Forecast:
    """Project each model's time at each image size, plain and tuned. The arguments are those of `yolotune estimate`."""
    seconds = None if deadline is None else parse_duration(str(deadline), "--deadline")
    jobs = _jobs(data, model, imgsz, job_arguments(args or {}, epochs=epochs, device=device))
    other = OtherMachine(machine, cpus, ram, shm, gpus, gpu, gpu_memory, data_there)
    if other.is_described:
        contexts = [other.context(job) for job in jobs]
        estimates = tuple(completed(context, from_arithmetic(context), seconds) for context in contexts)
        return Forecast(contexts[0].machine, estimates, seconds, other.notes(contexts[0]), estimate=True)
    if data_there:
        raise InputError("--data-there is a path on another machine.", "Describe that one with --gpu or --machine.")
    forecasts: list[JobForecast] = []
    notes: dict[str, None] = {}
    with default_progress(progress) as shown, trial_pool() as shared:
        for job in jobs:
            with set_up_trials(job, _OPTIONS, shown, download, shared=shared) as setup:
                shown.begin(setup.context, 0.0)
                measure = functools.partial(reported, setup.supervisor.measure, shown)
                forecast, trials = quick_estimate(setup.context, _OPTIONS, measure)
            remember_timing(setup, trials)
            forecasts.append(completed(setup.context, forecast, seconds))
            notes |= dict.fromkeys(setup.notes)
    return Forecast(setup.context.machine, tuple(forecasts), seconds, tuple(notes), setup.survey.simulated)

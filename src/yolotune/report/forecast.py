"""Prints the table and the progress of `yolotune estimate`."""

import os

from yolotune.domain.forecast import Forecast, JobForecast, Projection
from yolotune.domain.job import Context
from yolotune.domain.trial import Request
from yolotune.domain.units import duration
from yolotune.report import changes
from yolotune.report.live import BriefProgress
from yolotune.report.terminal import Screen

_FITS = {True: "yes", False: "no", None: "fails"}


def _cells(projection: Projection) -> tuple[str, str]:
    if projection.job_seconds is None:
        return "-", "-"
    return duration(projection.epoch_seconds), duration(projection.job_seconds)


def _in_time(job: JobForecast) -> str:
    if job.plan.in_time is None:
        return ""
    return "yes" if job.baseline.in_time else "if tuned" if job.plan.in_time else "no"


def _row(job: JobForecast) -> tuple[str, ...]:
    fits = "if tuned" if job.fits and job.baseline.status != "ok" else _FITS[job.fits]
    return os.path.basename(job.model), str(job.imgsz), fits, *_cells(job.baseline), *_cells(job.plan), _in_time(job)


def _show_tuned(screen: Screen, job: JobForecast) -> None:
    """Say what the tuned settings are. Where the job needs them, also give the command that leads to them."""
    if not (job.command and job.baseline.settings and job.plan.settings):
        return
    tuning = f" Tuning takes up to {duration(job.tuning_seconds)} more." * bool(job.tuning_seconds)
    changed = changes.listed(job.baseline.settings, job.plan.settings)
    screen.paragraph(f"{os.path.basename(job.model)} at {job.imgsz}, tuned: {changed}.{tuning}", hanging=2)
    if "if tuned" in _row(job):
        screen.command(job.command)


def show(screen: Screen, forecast: Forecast) -> None:
    for note in forecast.notes:
        screen.paragraph(note, "yellow")
    estimated = ", by estimate" * forecast.estimate
    screen.paragraph(f"{forecast.jobs[0].epochs} epochs on {forecast.machine.label}{estimated}:", "bold")
    deadline = f"in {duration(forecast.deadline_seconds)}"
    columns = ("model", "imgsz", "fits", "epoch", "job", "tuned epoch", "tuned job", deadline)
    screen.table(columns, map(_row, forecast.jobs))
    for job in forecast.jobs:
        if job.reason:
            screen.paragraph(f"{os.path.basename(job.model)} at {job.imgsz}, with your settings: {job.reason}")
        _show_tuned(screen, job)
    if forecast.estimate:
        screen.paragraph(
            "Nothing was timed: these are estimates, which can be off by 2× either way. "
            "Tuned is what `yolotune recommend` advises; a sweep on that machine measures.",
            "dim",
        )
        return
    screen.paragraph(
        f"Times are projected from a few seconds of {'simulated ' * forecast.simulated}training each, so they are "
        "rough. Tuned is one likely setting, not stress-tested; `yolotune sweep` may find a faster one.",
        "dim",
    )


class ForecastProgress(BriefProgress):
    """Shows one live line that names the job being timed."""

    def begin(self, context: Context, deadline: float) -> None:
        self._job = f"{os.path.basename(context.job.model)} at {context.job.imgsz}"

    def running(self, request: Request) -> None:
        self.show([f"Timing {self._job}: {request.settings}"])

"""Completes `estimate`'s forecasts: what ends in time, and how to train it. Also makes them for another machine."""

from dataclasses import replace

from yolotune import knobs
from yolotune.advice.recommend import estimated_rates, recommendation, starting_settings
from yolotune.domain import objects, records
from yolotune.domain.errors import InputError, YolotuneError
from yolotune.domain.forecast import JobForecast, Projection
from yolotune.domain.job import Context
from yolotune.domain.options import HEADROOM
from yolotune.domain.settings import Settings
from yolotune.tuning.predict import footprint


def from_arithmetic(context: Context) -> JobForecast:
    """Estimate the job with the user's settings and with those of `recommend`, which need no tuning."""
    job, own = context.job, starting_settings(context)
    rates, misfit = estimated_rates(context, own), footprint.misfit(context, own, HEADROOM)

    def projection(settings: Settings) -> Projection:
        return Projection(
            settings, "ok", rates.epoch_seconds(settings), job.training_seconds or rates.job_seconds(settings)
        )

    baseline, reason = (Projection(own, misfit[0]), misfit[1]) if misfit else (projection(own), "")
    try:
        plan = projection(recommendation(context).settings)
    except InputError:
        raise
    except YolotuneError as error:
        plan, reason = Projection(None, misfit[0] if misfit else "crash"), error.cause
    return JobForecast(job.model, job.imgsz, job.epochs, plan.status == "ok", baseline, plan, reason)


def _command(context: Context, forecast: JobForecast, settings: Settings) -> str:
    """Return the command that trains the tuned job. Without a budget, `train` would not time a short one."""
    job = context.job
    if forecast.tuning_seconds:
        args = {"model": job.model, "data": job.data, "imgsz": job.imgsz, "epochs": job.epochs, "device": job.device}
        args, program = args | job.args, "yolotune"
        options = ["--allow", "settings", "--budget", f"{forecast.tuning_seconds / 60:.0f}m"]
    else:
        args, program, options = knobs.ultralytics_args(job, settings), "yolo", []
    pairs = (f"{key}={records.plain(v)}" for key, v in args.items() if v is not None and objects.fits_a_file(v))
    return context.machine.shell.command([program, "train", *pairs, *options])


def completed(context: Context, forecast: JobForecast, deadline: float | None) -> JobForecast:
    def marked(projection: Projection, before: float) -> Projection:
        seconds = projection.job_seconds
        return replace(projection, in_time=None if deadline is None else bool(seconds and before + seconds <= deadline))

    baseline, settings = marked(forecast.baseline, 0.0), forecast.plan.settings
    if settings is None or settings == baseline.settings:
        return replace(forecast, baseline=baseline, plan=marked(forecast.plan, 0.0), tuning_seconds=0.0)
    plan = marked(forecast.plan, forecast.tuning_seconds)
    return replace(forecast, baseline=baseline, plan=plan, command=_command(context, forecast, settings))

"""Recommends what an earlier sweep of the same job has measured on this machine."""

from yolotune.advice.recommend import THIS_JOB, job_range
from yolotune.domain.job import Context
from yolotune.domain.result import Recommendation, Result, SweptConfig, Timing
from yolotune.domain.settings import MAIN_KNOBS
from yolotune.tuning.predict import footprint


def config_to_keep(result: Result, job: str) -> SweptConfig | None:
    """Return the result's config, unless the sweep could not choose it freely or did not stress-test it."""
    config = result.config
    if not (config and config.stress_tested and config.epoch_seconds and config.footprint):
        return None
    if result.allow != "settings" or config.verdict == "pinned" or not config.alternatives:
        return None
    setup = config.setup_seconds or 0.0
    return SweptConfig(job, config.settings, setup, config.epoch_seconds, config.footprint, result.knobs)


def _reason(config: SweptConfig, name: str) -> str:
    rows = (row for row in config.knobs if row.name == name and row.speedup and row.against)
    timed = [
        f"{row.value} was {row.speedup:.2f}× as fast as {other}"
        for row in rows
        if row.against and (other := row.against.get(name)) != row.value
    ]
    in_the_plan = name in {"workers", "amp"} and config.settings.kind != "cuda"
    only = " Plain Ultralytics ignores it on this device; the sweep's plan can use it." * in_the_plan
    return (f"Timed alone, {'; '.join(timed)}." if timed else "No other value was timed alone.") + only


def as_swept(context: Context, timing: Timing | None, job: str) -> Recommendation | None:
    """Return the config of this job's latest sweep, if there is one and it still fits in the memory that is free."""
    if not (timing and (config := timing.config) and config.job == job and context.dataset):
        return None
    free = footprint.limits(context, config.settings)
    if any(need > room for status, (_, need) in footprint.needs(config.footprint).items() if (room := free[status])):
        return None
    seconds = config.setup_seconds + context.job.epochs * config.epoch_seconds
    return Recommendation(
        **vars(context),
        settings=config.settings,
        reasons={name: _reason(config, name) for name in MAIN_KNOBS},
        footprint=config.footprint,
        estimate=False,
        job_seconds=job_range(context, seconds, THIS_JOB),
        basis=f"as these settings were timed here on {timing.date}",
    )

"""What can be changed without timing anything: only what is checked at the start of the run, and costs no memory."""

from yolotune import knobs
from yolotune.domain.job import Context
from yolotune.domain.options import Level
from yolotune.domain.settings import Settings
from yolotune.knobs.process import with_idle_cores_used
from yolotune.tuning.search.space import baseline_settings


def settings(context: Context, allowed: Level) -> Settings:
    """They never depend on the machine's load, because other threads give other weights.

    Several GPUs stay with Ultralytics' own launcher, and so with all its settings.
    """
    baseline = baseline_settings(context)
    if baseline.ranks > 1:
        return baseline
    safe = (
        each.name
        for each in knobs.ACCELERATIONS.values()
        if not (each.setting or each.in_step)
        and each.offered(context, baseline)
        and all(baseline.get(knob) == value for knob, value in each.needs.items())
    )
    return knobs.within(allowed, with_idle_cores_used(context, baseline.but(accelerations=tuple(safe))), baseline)

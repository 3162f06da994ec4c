"""What can be changed without timing anything: only what is checked at the start of the run, and costs no memory."""

from yolotune import knobs
from yolotune.domain.job import Context
from yolotune.domain.settings import Settings
from yolotune.search.space import baseline_settings

_FEW_CORES = 8  # Ultralytics takes so many threads at most. More have not been timed, and may not pay.
_IDLE = 0.5  # cores that others may be using


def settings(context: Context, busy_cores: float) -> Settings:
    """Several GPUs stay with Ultralytics' own launcher, and so with all its settings."""
    baseline, cpu = baseline_settings(context), context.machine.cpu
    if baseline.ranks > 1:
        return baseline
    safe = (
        each.name
        for each in knobs.ACCELERATIONS.values()
        if not (each.setting or each.in_step)
        and each.offered(context, baseline)
        and all(baseline.get(knob) == value for knob, value in each.needs.items())
    )
    idle_cores = baseline.kind == "cpu" and cpu.stock_threads < cpu.usable_physical <= _FEW_CORES and busy_cores < _IDLE
    return baseline.but(accelerations=tuple(safe), threads=cpu.usable_physical if idle_cores else None)

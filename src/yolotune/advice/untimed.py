"""Chooses the changes that need no timing: those that were seen to win on this kind of hardware, or on this machine."""

from yolotune import knobs
from yolotune.domain.job import Context
from yolotune.domain.options import Level
from yolotune.domain.settings import Settings
from yolotune.knobs.process import keeps_freed_memory, with_idle_cores_used
from yolotune.tuning.predict import footprint
from yolotune.tuning.search.space import baseline_settings

_SPARE_RAM = 0.5  # that must be left, for an allocator whose use of it cannot be projected


def _for_the_hardware(context: Context, baseline: Settings) -> Settings:
    chosen = with_idle_cores_used(context, baseline)
    if baseline.kind == "cpu" and context.machine.is_x86 and not baseline.compile:
        return chosen.but(channels_last=True, allocator="glibc" if context.machine.libc == "glibc" else "default")
    return chosen


def _with_winner(chosen: Settings, winner: Settings) -> Settings:
    """Take from a plan for the same model what does not depend on its dataset, batch or ranks."""
    if winner.device != chosen.device or winner.compile != chosen.compile:
        return chosen
    in_step = tuple(each.name for each in knobs.accelerations(winner) if not (each.setting or each.moves_work))
    threads = chosen.threads or (winner.threads if winner.ranks == 1 else None)
    layout = winner.channels_last if chosen.channels_last is None else chosen.channels_last
    return chosen.but(threads=threads, channels_last=layout, accelerations=in_step)


def settings(context: Context, allowed: Level, winner: Settings | None = None) -> Settings:
    """Return the baseline with the changes that are safe without a trial. `winner` is this model's last best plan.

    Nothing that changes the weights depends on the machine's load. A multi-GPU job keeps Ultralytics' own launcher, and
    so all of its settings.
    """
    baseline = baseline_settings(context)
    if baseline.ranks > 1:
        return baseline
    chosen = _for_the_hardware(context, baseline)
    chosen = _with_winner(chosen, winner) if winner else chosen
    safe = (
        each.name
        for each in knobs.ACCELERATIONS.values()
        if not each.setting
        and (not each.in_step or each.is_on(chosen))
        and each.offered(context, baseline)
        and all(baseline.get(knob) == value for knob, value in each.needs.items())
    )
    chosen = chosen.but(accelerations=tuple(safe))
    if keeps_freed_memory(chosen) and footprint.misfit(context, chosen, _SPARE_RAM):
        chosen = chosen.but(allocator=baseline.allocator)
    return knobs.within(allowed, chosen, baseline)

"""Chooses the changes that need no timing: those that were seen to win on this kind of hardware, or on this machine."""

from yolotune import knobs
from yolotune.domain.job import Context
from yolotune.domain.options import Level, Options
from yolotune.domain.settings import Settings
from yolotune.knobs.process import keeps_freed_memory, without_kept_memory
from yolotune.tuning.predict import footprint
from yolotune.tuning.search.space import baseline_settings

_SPARE_RAM = 0.5  # that must be left, for an allocator whose use of it cannot be projected


def _with_winner(context: Context, chosen: Settings, winner: Settings) -> Settings:
    """Take from a plan for the same model and device what only rounds, and does not depend on the dataset."""
    if winner.device != chosen.device:
        return chosen
    for knob in knobs.KNOBS if winner.ranks == chosen.ranks else ():
        is_open = knob.level != "settings" and chosen.get(knob.name) == knob.default
        if is_open and winner.get(knob.name) in knob.values(context, chosen, Options()):
            chosen = chosen.but(**{knob.name: winner.get(knob.name)})
    in_the_step = (each.name for each in knobs.accelerations(winner) if not (each.setting or each.moves_work))
    return chosen.but(accelerations=tuple(in_the_step))


def settings(context: Context, allowed: Level, winner: Settings | None = None) -> Settings:
    """Return the baseline with the changes that are safe without a trial. `winner` is this model's last best plan.

    Nothing that changes the weights depends on the machine's load. A multi-GPU job keeps Ultralytics' own launcher, and
    so all of its settings.
    """
    baseline = baseline_settings(context)
    if baseline.ranks > 1:
        return baseline
    chosen = baseline.but(**{knob.name: knob.untimed(context, baseline) for knob in knobs.KNOBS if knob.untimed})
    chosen = _with_winner(context, chosen, winner) if winner else chosen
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
        chosen = without_kept_memory(chosen)
    return knobs.within(allowed, chosen, baseline)

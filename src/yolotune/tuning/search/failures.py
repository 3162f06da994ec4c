"""Decides which settings a failure rules out, and which lighter settings to try next."""

from collections.abc import Iterator, Sequence

from yolotune import knobs
from yolotune.domain.job import Context
from yolotune.domain.settings import Settings
from yolotune.domain.trial import STRESS_TEST, Status, Trial
from yolotune.knobs.costs import priors, rules
from yolotune.knobs.declaration import FailureContext
from yolotune.knobs.process import keeps_freed_memory
from yolotune.tuning.predict import footprint
from yolotune.tuning.search.space import Space

_LABELS_TO_BLAME = 0.25  # label matching is blamed above this share of RAM; a guess. Ordinary datasets stay under 0.1.


def _as_large(context: Context, settings: Settings, other: Settings) -> bool:
    if any(knob.cost.device_bytes(context, settings) < knob.cost.device_bytes(context, other) for knob in knobs.KNOBS):
        return False
    as_precise = settings.amp == "off" or other.amp != "off"
    return settings.kind == other.kind and settings.rank_batch >= other.rank_batch and as_precise


def rules_out(context: Context, failed: Trial, settings: Settings, passed: Sequence[Settings]) -> bool:
    """Return whether `settings` would fail in the same way. `passed` lists the settings that ran."""
    bad = failed.requested
    if failed.status == "budget":
        return False
    if settings == bad:
        return True
    if bad.batch < 1:  # AutoBatch's choice is unknown
        return False
    others = () if bad in passed else passed  # if settings that ran were as heavy, another knob is to blame
    if failed.status == "gpu_oom" and not any(_as_large(context, other, bad) for other in others):
        return _as_large(context, settings, bad)
    if failed.status == "shm":
        return footprint.shm_bytes(context, settings) >= footprint.shm_bytes(context, bad) > 0
    if failed.status == "open_files":
        return rules.all_workers(context, settings) >= rules.all_workers(context, bad) > 0
    if failed.status in {"host_oom", "worker_killed"} and settings not in passed:
        needed = footprint.project(context, bad).ram_bytes
        labels = bad.batch * priors.assignment_bytes(context) * (bad.kind != "cuda" and failed.purpose == STRESS_TEST)
        if labels > _LABELS_TO_BLAME * needed and settings.batch >= bad.batch:
            return True
        heavier = footprint.project(context, settings).ram_bytes >= needed
        return heavier and (keeps_freed_memory(settings) or not keeps_freed_memory(bad))
    if failed.status == "bad_loss" and bad.amp != "off" and all(other.amp != bad.amp for other in others):
        return settings.amp == bad.amp
    if failed.status == "altered" and failed.effective:
        blamed = {k: v for k, v in bad.differences(failed.effective).items() if v is not None}
    else:  # blame whatever sets it apart from the nearest settings that ran
        blamed = min((bad.differences(other) for other in passed), key=len, default={})
        new = {name for name, value in blamed.items() if all(other.get(name) != value for other in passed)}
        suspect = next((knob for knob in knobs.remedies(failed.status) if knob.name in new), None)
        unproven = set(bad.accelerations).difference(*(other.accelerations for other in passed))
        if failed.status == "crash" and passed and unproven:  # a new acceleration is a far likelier cause than a count
            switches = (name for name in new - {"accelerations"} if knobs.BY_NAME[name].least is None)
            return unproven <= {*settings.accelerations} and all(settings.get(n) == blamed[n] for n in switches)
        if failed.status == "timeout" and suspect:  # a second hang costs too much, so rule out the likeliest cause
            ours, theirs = settings.get(suspect.name), blamed[suspect.name]
            most = max(other.get(suspect.name) or 0 for other in passed) if suspect.least is not None else None
            return bool(ours == theirs or (most is not None and (theirs or 0) > most and (ours or 0) > most))
    return bool(blamed) and all(settings.get(name) == value for name, value in blamed.items())


def casts_doubt(failed: Trial, settings: Settings, baseline: Settings) -> bool:
    """Return whether `settings` may share the cause of a failed stress test, and so must pass one of their own."""
    bad = failed.requested
    if failed.status in {"gpu_oom", "host_oom", "worker_killed"}:
        return settings.kind == bad.kind and settings.batch >= bad.batch
    if failed.status in {"budget", "shm", "open_files", "altered"}:  # `rules_out` already covers these fully
        return False
    changes = bad.differences(baseline)
    return not changes or any(settings.get(name) == value for name, value in changes.items())


def steps_down(space: Space, settings: Settings, cause: Status) -> Iterator[Settings]:
    for knob in (knob for knob in knobs.remedies(cause) if knob.may_change(space.options)):
        values, listed = space.values(knob.name, settings), bool(space.listed(knob.name, settings))
        for value in knob.steps_down(FailureContext(space.context, cause, settings.get(knob.name), values, listed)):
            if (lighter := space.move(settings, knob.name, value)) != settings and space.allows(lighter):
                yield lighter

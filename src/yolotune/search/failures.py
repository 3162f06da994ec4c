"""What a failure rules out, and the way down from it."""

from collections.abc import Iterator, Sequence
from typing import Any

from yolotune.domain.job import Context
from yolotune.domain.settings import Settings
from yolotune.domain.trial import Status, Trial
from yolotune.search import footprint, trainer
from yolotune.search.space import Space

SHM_SAVERS = ("prefetch", "val_batch", "val_workers")  # shallower queues and a lighter validation
_LABELS_TO_BLAME = 0.25  # of the projected RAM; a guess. Ordinary datasets stay under a tenth.
# The knobs that relieve each cause, the cheapest in speed first.
_ANY = ("compile", "ranks", "allocator", "channels_last", "staged", "cache", "amp", "workers")
_RELIEF: dict[Status, tuple[str, ...]] = {
    "gpu_oom": ("batch", "amp"),
    "host_oom": ("cache", "allocator", "workers", "ranks", "batch"),
    "worker_killed": ("cache", "workers"),
    "shm": (*SHM_SAVERS, "workers", "batch"),
    "open_files": ("workers", "ranks"),
    "disk_full": ("cache", "staged"),
    "bad_loss": ("amp", "compile", "channels_last"),
}


def _pool(context: Context, settings: Settings) -> int:
    return settings.workers + trainer.val_workers(context, settings)


def _as_large(settings: Settings, other: Settings) -> bool:
    as_precise = settings.amp == "off" or other.amp != "off"
    return settings.kind == other.kind and settings.rank_batch >= other.rank_batch and as_precise


def rules_out(context: Context, failed: Trial, settings: Settings, passed: Sequence[Settings]) -> bool:
    """Whether `settings` would meet the same failure. `passed` are settings that ran."""
    bad = failed.requested
    if failed.status == "budget":
        return False
    if settings == bad:
        return True
    if bad.batch < 1:  # AutoBatch's choice is unknown
        return False
    others = () if bad in passed else passed  # where these got as far, some other knob is to blame
    if failed.status == "gpu_oom" and not any(_as_large(other, bad) for other in others):
        return _as_large(settings, bad)
    if failed.status == "shm":
        return footprint.shm_bytes(context, settings) >= footprint.shm_bytes(context, bad) > 0
    if failed.status == "open_files":
        return _pool(context, settings) >= _pool(context, bad) > 0
    if failed.status in {"host_oom", "worker_killed"} and settings not in passed:
        needed = footprint.project(context, bad).ram_bytes
        labels = bad.batch * footprint.assignment_bytes(context) * (bad.kind != "cuda" and failed.purpose == "soak")
        if labels > _LABELS_TO_BLAME * needed and settings.batch >= bad.batch:
            return True
        heavier = footprint.project(context, settings).ram_bytes >= needed
        return heavier and settings.allocator in {bad.allocator, "glibc"}
    if failed.status == "bad_loss" and bad.amp != "off" and all(other.amp != bad.amp for other in others):
        return settings.amp == bad.amp
    if failed.status == "altered" and failed.effective:
        blamed = {k: v for k, v in bad.differences(failed.effective).items() if v is not None}
    else:  # blame whatever sets it apart from the nearest settings that ran
        blamed = min((bad.differences(other) for other in passed), key=len, default={})
    return bool(blamed) and all(getattr(settings, name) == value for name, value in blamed.items())


def casts_doubt(failed: Trial, settings: Settings, baseline: Settings) -> bool:
    """Whether `settings` may share the cause of a failed soak, and so must pass one of their own."""
    bad = failed.requested
    if failed.status in {"gpu_oom", "host_oom", "worker_killed"}:
        return settings.kind == bad.kind and settings.batch >= bad.batch
    if failed.status in {"budget", "shm", "open_files"}:  # `rules_out` knows all that these cover
        return False
    changes = bad.differences(baseline)
    return not changes or any(getattr(settings, name) == value for name, value in changes.items())


def _lighter(space: Space, settings: Settings, name: str, cause: Status) -> list[Any]:
    now, values = getattr(settings, name), space.values(name, settings)
    if name == "batch" and not space.listed(name, settings):
        same = trainer.same_recipe_batches(space.context)
        values = sorted({*same, *([now // 2] if same[0] > now // 2 > 0 else [])})
    if name == "amp":
        return [v for v in values if v != now and (v != "off" if cause == "gpu_oom" else now != "off")][::-1]
    if name in {"workers", "batch", "ranks", "prefetch", "val_workers", "val_batch"}:
        most = 1 << 30 if now is None else now // 2 if cause == "open_files" else now - 1
        return sorted((v for v in values if v is not None and v <= most), reverse=True)
    default = getattr(Settings, name)
    return [default] if now != default and default in values else []


def steps_down(space: Space, settings: Settings, cause: Status) -> Iterator[Settings]:
    for name in _RELIEF.get(cause, _ANY):
        for value in _lighter(space, settings, name, cause):
            if (lighter := space.move(settings, name, value)) != settings and space.allows(lighter):
                yield lighter

"""Finds the bottleneck of a running training from observations of its processes."""

from collections.abc import Iterator, Sequence
from statistics import fmean

from yolotune.domain.explanation import Activity, Explanation, Observation
from yolotune.domain.growth import steady_growth
from yolotune.domain.limits import GPU_BUSY, GPU_IDLE, GPU_UNUSED, Limit, TimeSpent, loading_threshold
from yolotune.domain.result import Finding
from yolotune.domain.units import duration, size

# Guessed thresholds, which the tests check against real runs.
_BUSY, _IDLE = 0.85, 0.3  # shares of the time
_MOSTLY = 0.5
_SOON = 3600  # seconds


def _at_work(workers: Sequence[Activity]) -> list[Activity]:
    """Return the active workers. Validation workers sleep during training, and training workers during validation."""
    most = max((worker.running + (worker.in_io or 0) for worker in workers), default=0)
    return [worker for worker in workers if worker.running + (worker.in_io or 0) >= _IDLE * most]


def _running(processes: Sequence[Activity]) -> float:
    return fmean(process.running for process in processes)


def _in_io(processes: Sequence[Activity]) -> float:
    return fmean(process.in_io or 0 for process in processes)


def _loading_limit(seen: Observation) -> Limit | None:
    """Return whether storage or the loader limits loading, or None if neither shows.

    Waiting for a FUSE mount, or for any disk outside Linux, looks like sleep.
    """
    loading = _at_work(seen.workers) or seen.trainers
    return "storage" if _in_io(loading) > _running(loading) else "loader" if _running(loading) > _MOSTLY else None


def _step_limit(seen: Observation) -> Limit | None:
    if not seen.on_a_gpu:
        return "device" if _running(seen.trainers) > _MOSTLY else None
    if seen.gpu_percent is None or seen.gpu_is_shared:
        return None
    if seen.gpu_percent >= GPU_BUSY:
        return "device"
    return "launches" if GPU_UNUSED < seen.gpu_percent < GPU_IDLE and _running(seen.trainers) > _BUSY else None


def _overlaps(seen: Observation) -> bool:
    return bool(seen.workers) or seen.on_a_gpu


def _by_phases(seen: Observation) -> Limit | None:
    share = seen.phases.get
    spent = TimeSpent(
        share("loader", 0), share("step", 0), share("validation", 0), share("checkpoint", 0), _overlaps(seen)
    )
    return (
        _loading_limit(seen)
        if spent.limit == "loader"
        else _step_limit(seen)
        if spent.limit == "device"
        else spent.limit
    )


def _limit(seen: Observation) -> Limit | None:
    if seen.phases:
        return _by_phases(seen)
    if seen.workers and not all(any(each.cores for each in side) for side in (seen.trainers, seen.workers)):
        return None  # one of them never ran, so no batch went from one to the other
    if (seen.gpu_percent or 0) >= GPU_BUSY and not seen.gpu_is_shared:
        return "device"
    if workers := _at_work(seen.workers):
        # A worker idles only when its queue is full. If the trainer idles and the workers never do, they are the limit.
        if _running(workers) + _in_io(workers) < _BUSY:
            return _step_limit(seen)
        return _loading_limit(seen) if _running(seen.trainers) < _BUSY else None
    if _in_io(seen.trainers) > _running(seen.trainers):
        return "storage"
    if seen.reading_share is None:
        return None
    if seen.reading_share > loading_threshold(_overlaps(seen)):
        return "loader"
    # On a GPU, augmentation alone can slow the trainer, and from outside it looks the same as launching kernels.
    return None if seen.on_a_gpu else _step_limit(seen)


def _activity(name: str, processes: Sequence[Activity]) -> str:
    waiting = f", waiting for a disk {_in_io(processes):.0%}" * (processes[0].in_io is not None)
    cores = sum(process.cores for process in processes)
    return f"{name}: busy {_running(processes):.0%} of the time{waiting}; {cores:.1f} cores."


def _evidence(seen: Observation) -> Iterator[str]:
    yield _activity("Trainer" if len(seen.trainers) == 1 else f"{len(seen.trainers)} trainers", seen.trainers)
    if workers := _at_work(seen.workers):
        yield _activity(f"Loader workers ({len(workers)} of {len(seen.workers)} at work)", workers)
    elif seen.phases or seen.reading_share is None:
        yield "There are no loader workers, so the trainer loads its own images."
    elif seen.reading_share:
        yield f"There are no loader workers. The trainer loads images for about {seen.reading_share:.0%} of the time."
    else:
        yield "There are no loader workers, and no files are read. Augmenting cannot be told from the step here."
    if seen.phases:
        names = {"loader": "getting batches", "step": "the step", "checkpoint": "saving checkpoints"}
        parts = sorted(seen.phases.items(), key=lambda part: -part[1])
        yield f"Its Python stack: {', '.join(f'{names.get(phase, phase)} {share:.0%}' for phase, share in parts)}."
    if seen.on_a_gpu:
        shared = ", by this job and others" * seen.gpu_is_shared
        yield "GPU: its use is unknown." if seen.gpu_percent is None else f"GPU: {seen.gpu_percent:.0f}% busy{shared}."
    if held := seen.memory_bytes:
        change = f"{size(abs(held[-1] - held[0]))} {'less' if held[-1] < held[0] else 'more'}"
        yield f"Memory: {size(held[-1])}, {change} than {duration(seen.seconds)} before."


def _findings(seen: Observation) -> Iterator[Finding]:
    if growth := steady_growth(seen.memory_bytes):
        a_second = growth * (len(seen.memory_bytes) - 1) / seen.seconds
        if (left := seen.available_bytes / a_second) < _SOON:
            message = (
                f"Memory grows by {size(60 * a_second)} a minute, which would use it up in {duration(left)}. "
                "In the first epoch, caches that fill look the same."
            )
            yield Finding("memory-growth", "warning", message, f"yolotune explain --pid {seen.pid} --seconds 60")
    if seen.gpu_is_shared:
        yield Finding("gpu-shared", "warning", "Another process computes on this job's GPU.", "nvidia-smi")
    if seen.on_a_gpu and not seen.workers:
        message = "With workers=0 the GPU stands still while each batch is loaded."
        yield Finding("no-workers", "warning", message, "yolo train workers=8 ...")


def explained(seen: Observation) -> Explanation:
    limit, evidence = _limit(seen), list(_evidence(seen))
    if limit and not seen.phases:
        evidence.append("This covers only the seconds watched, which may have fallen in validation.")
    sides = filter(None, (seen.trainers, _at_work(seen.workers)))
    if limit is None and max(map(_running, sides)) < _IDLE:
        evidence.append("It waits for something that does not show here, such as a network drive or another machine.")
    if limit is None and not seen.phases:
        evidence.append("Watch for longer, or install py-spy, with which its Python stack is read too.")
    return Explanation(limit, tuple(evidence), tuple(_findings(seen)), observation=seen)

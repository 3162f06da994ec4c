"""What Ultralytics' trainer makes of a job's batch, workers and threads."""

import math

from yolotune.domain.job import Context
from yolotune.domain.settings import Settings


def effective_batch(context: Context, batch: int) -> int:
    return batch * max(1, round(int(context.job.arg("nbs")) / batch))


def job_batch(context: Context) -> int:
    """The user's batch, with Ultralytics' default standing in for AutoBatch."""
    return int(batch) if (batch := context.job.arg("batch")) >= 1 else 16


def job_effective_batch(context: Context) -> int:
    return effective_batch(context, job_batch(context) if context.job.arg("batch") >= 1 else 1)


def same_recipe_batches(context: Context) -> list[int]:
    """The batches that keep the user's effective batch, and so their weight decay."""
    target = job_effective_batch(context)
    small = [b for b in range(1, math.isqrt(target) + 1) if target % b == 0]
    return sorted({b for b in (*small, *(target // b for b in small)) if effective_batch(context, b) == target})


def _worker_cap(context: Context, settings: Settings) -> int:
    """Ultralytics gives no loader more workers than the CPUs for each visible GPU."""
    visible = settings.ranks if "hides_gpus" in context.software.features else len(context.machine.gpus)
    return context.machine.cpu.logical // (max(1, visible) if settings.kind == "cuda" else 1)


def stock_workers(context: Context, settings: Settings) -> int:
    """The most workers that Ultralytics starts: none off CUDA, and no more than there are batches."""
    if settings.kind != "cuda":
        return 0
    batches = math.ceil(context.data.train_images / max(1, settings.batch))
    return min(_worker_cap(context, settings), batches if batches > 1 else 0)


def val_workers(context: Context, settings: Settings) -> int:
    asked = settings.val_pool(context.job.task)[0]
    return min(asked, _worker_cap(context, settings)) if settings.val_workers is None else asked


def threads_of(context: Context, settings: Settings) -> int:
    return settings.threads or context.machine.cpu.stock_threads if settings.kind == "cpu" else 1

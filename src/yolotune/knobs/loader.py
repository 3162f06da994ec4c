"""Declares the knobs for the loaders' workers and queues, and for the validation batch."""

from yolotune.domain.job import Context
from yolotune.domain.options import Options
from yolotune.domain.settings import Settings
from yolotune.knobs.costs import rules
from yolotune.knobs.declaration import ANY_CAUSE, Argument, Cost, Knob

_CODE = "yolotune.training.appliers.loader"
_TIGHT_SHM = 6000  # bytes for each pixel of an image: about what Ultralytics' default queues need


def _worker_counts(context: Context, settings: Settings, options: Options) -> list[int]:
    # Workers that wait on slow storage use little CPU, so it can help to have more of them than cores.
    most = max(1, context.machine.cpu.usable * (2 if context.storage.slow else 1) // settings.ranks)
    counts = {0, 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, most, rules.stock_workers(context, settings)}
    return sorted(count for count in counts if count <= most)


def _shm_is_tight(context: Context) -> bool:
    free = context.machine.shm.free_bytes
    return free is not None and free < _TIGHT_SHM * context.job.imgsz**2


WORKERS = Knob(
    "workers",
    "loader",
    "loader",
    f"{_CODE}:Workers",
    _worker_counts,
    least=0,
    argument=Argument(lambda s, job: s.workers),
    stock=lambda c, s: s.workers <= rules.stock_workers(c, s),
    relieves={"open_files": 1, "worker_killed": 2, "host_oom": 3, "shm": 4, ANY_CAUSE: 8},
    learning=lambda c, s: "Random augmentations differ, as with another seed.",
    words=lambda s: f"{s.workers} loader worker{'s' * (s.workers != 1)}",
)

PREFETCH = Knob(
    "prefetch",
    "loader",
    "loader",
    f"{_CODE}:Prefetch",
    lambda c, s, o: [None, 2, 1] if s.workers and _shm_is_tight(c) else [None],
    least=1,
    follows=lambda c, s, moved: s.prefetch if s.workers else None,
    relieves={"shm": 1},
)

VAL_WORKERS = Knob(
    "val_workers",
    "validation",
    "loader",
    f"{_CODE}:ValWorkers",
    lambda c, s, o: [None, *sorted({0, s.workers})] if s.workers else [None],
    least=0,
    follows=lambda c, s, moved: s.val_workers if s.workers else None,
    relieves={"shm": 3},
)

VAL_BATCH = Knob(
    "val_batch",
    "validation",
    "loader",
    f"{_CODE}:ValBatch",
    lambda c, s, o: [None, s.rank_batch] if s.but(val_batch=None).val_pool(c.job.task)[1] > s.rank_batch else [None],
    least=1,
    follows=lambda c, s, moved: s.rank_batch if s.val_batch and moved in {"batch", "ranks"} else s.val_batch,
    cost=Cost(
        validation=lambda c, s: 1 / 1.03 if s.val_batch and s.kind == "cuda" else 1.0,  # a guess
    ),
    relieves={"shm": 2},
    learning=lambda c, s: "Validation pads its images differently, which can move its metrics slightly.",
)

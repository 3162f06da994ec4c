"""Every knob, declared once. `training/apply.py` or `training/runtime.py` applies it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from yolotune.domain.job import Context
from yolotune.domain.options import Options
from yolotune.domain.settings import Settings
from yolotune.search import priors, trainer

SMALLEST_BATCH = 8  # for each rank; below it, batch normalisation's statistics suffer


@dataclass(frozen=True)
class Knob:
    name: str
    stage: Literal["loader", "device", "validation"]
    values: Callable[[Context, Settings, Options], Sequence[Any]]
    """What to try here, beside the other knobs' present values."""
    stock: Callable[[Context, Settings], bool] | None = None
    """Whether plain Ultralytics can apply the value. Without this, it can apply only the default."""
    speed: Callable[[Context, Settings], float] = lambda context, settings: 1.0
    """A first guess at the device's relative speed. Trials correct it."""
    doubt: float = 0.01
    """How wrong that guess may be, as a standard deviation of log time."""
    learning: Callable[[Context, Settings], str | None] = lambda context, settings: None
    """What a change to this value can do to what is learned."""


def _batches(context: Context, settings: Settings, options: Options) -> list[int]:
    batches = trainer.same_recipe_batches(context)
    batches += [2 * batches[-1], 4 * batches[-1]] * options.large_batch
    return [b for b in batches if SMALLEST_BATCH <= b <= context.data.train_images]


def _batch_learning(context: Context, settings: Settings) -> str | None:
    if settings.batch not in (same := trainer.same_recipe_batches(context)):
        now = trainer.effective_batch(context, settings.batch)
        return f"the effective batch goes from {same[-1]} to {now}, and weight decay scales with it"
    if context.job.task == "classify":
        return "classification's loss is a mean, so the gradient's scale changes with the batch"
    return f"batch normalisation sees {settings.rank_batch} images at a time; the effective batch is unchanged"


def _workers(context: Context, settings: Settings, options: Options) -> list[int]:
    # Workers that wait on slow storage use little CPU, so more of them than cores can pay.
    most = max(1, context.machine.cpu.usable * (2 if context.storage.slow else 1) // settings.ranks)
    counts = {0, 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, most, trainer.stock_workers(context, settings)}
    return sorted(count for count in counts if count <= most)


def _precisions(context: Context, settings: Settings, options: Options) -> list[str]:
    gpus = context.gpus(settings.devices)
    fp16 = bool(gpus) and all(gpu.fp16 for gpu in gpus)
    bf16 = bool(gpus) and all(gpu.bf16 for gpu in gpus) and "bf16" in context.software.features
    return ["off", *["fp16"] * fp16, *["bf16"] * (bf16 or (settings.kind == "cpu" and bool(context.machine.cpu.bf16)))]


def _threads(context: Context, settings: Settings, options: Options) -> list[int | None]:
    if settings.kind != "cpu":
        return [None]
    cpu = context.machine.cpu
    totals = (cpu.usable_physical // 2, cpu.usable_physical, cpu.usable - settings.workers * settings.ranks, cpu.usable)
    counts = sorted({max(1, total // settings.ranks) for total in totals})
    return [None if count == cpu.stock_threads and settings.ranks == 1 else count for count in counts]


def _ranks(context: Context, settings: Settings, options: Options) -> list[int]:
    if settings.kind == "cuda":
        return sorted({1, len(settings.device.split(","))})
    shared = settings.kind == "cpu" and not context.job.arg("rect")
    return [ranks for ranks in (1, 2, 4, 8) if ranks == 1 or (shared and ranks <= context.machine.cpu.usable_physical)]


def _can_pin(context: Context, settings: Settings) -> bool:
    cpu = context.machine.cpu
    if cpu.affinity is None or len(cpu.affinity) > cpu.usable:  # under a quota, the cores are shared with others
        return False
    nodes = sum(bool(set(cores) & set(cpu.affinity)) for cores in cpu.numa.values())
    return nodes > 1 and (settings.kind == "cuda" or settings.ranks > 1)


def _worth_staging(context: Context, settings: Settings) -> bool:
    """A dataset that stays in the mosaic buffer is decoded only once as it is."""
    costly = context.staged_share < 0.5 or context.storage.slow
    return (
        context.staging.writable
        and costly
        and (context.staged_share < 0.1 or not context.resident(settings.rank_batch))
    )


def _tight_shm(context: Context) -> bool:
    free = context.machine.shm.free_bytes
    return free is not None and free < 6000 * context.job.imgsz**2


def _on_cuda(value: Any, off: Any = False) -> Callable[[Context, Settings, Options], list[Any]]:
    return lambda c, s, o: [off, value] if s.kind == "cuda" else [off]


KNOBS = (
    Knob("workers", "loader", _workers, stock=lambda c, s: s.workers <= trainer.stock_workers(c, s)),
    Knob(
        "batch",
        "device",
        _batches,
        stock=lambda c, s: True,
        speed=priors.batch_speed,
        doubt=0.05,
        learning=_batch_learning,
    ),
    Knob(
        "cache",
        "loader",
        # A disk cache writes into the dataset, so it is tried only for those who list it or use it already.
        lambda c, s, o: ["none", "ram", *["disk"] * (str(c.job.arg("cache")).lower() == "disk")],
        stock=lambda c, s: True,
        learning=lambda c, s: "mosaic mixes any images, not only recent ones" if s.cache == "ram" else None,
    ),
    Knob(
        "amp",
        "device",
        _precisions,
        stock=lambda c, s: s.amp == "off" or s.kind == "cuda",
        speed=priors.amp_speed,
        doubt=0.1,
        learning=lambda c, s: "the network's arithmetic is rounded differently",
    ),
    Knob(
        "ranks",
        "device",
        _ranks,
        stock=lambda c, s: s.ranks == 1 or s.kind == "cuda",
        speed=lambda c, s: float(s.ranks ** (0.8 if s.kind == "cpu" else 0.9)),
        doubt=0.08,
        learning=lambda c, s: f"each rank normalises its own {s.rank_batch} images; the effective batch is unchanged",
    ),
    Knob(
        "device",
        "device",
        lambda c, s, o: ["cpu", "mps"] if c.machine.mps and c.job.device is None else [s.device],
        stock=lambda c, s: True,
        speed=lambda c, s: 8.0 if s.kind == "mps" else 1.0,
        doubt=0.8,
    ),
    Knob("threads", "device", _threads, speed=priors.thread_speed, doubt=0.1),
    Knob(
        "channels_last",
        "device",
        # On CUDA the other choice is whichever Ultralytics does not make by itself.
        lambda c, s, o: (
            [None]
            if s.kind == "mps"
            else [None, s.kind == "cpu" or "channels_last" not in c.software.features or c.machine.system == "Windows"]
        ),
        stock=lambda c, s: s.channels_last is None or (s.kind == "cuda" and "channels_last" in c.software.features),
        speed=lambda c, s: {None: 1.0, True: 1.2, False: 0.9}[s.channels_last],
        doubt=0.06,
    ),
    Knob(
        "allocator",
        "device",
        lambda c, s, o: [
            "default",
            *{"cpu": ["glibc"], "cuda": ["expandable"]}.get(s.kind, []) * (c.machine.libc == "glibc"),
        ],
        speed=lambda c, s: 1.08 if s.allocator == "glibc" else 1.0,
        doubt=0.04,
    ),
    Knob(
        "pin",
        "device",
        lambda c, s, o: [False, True] if _can_pin(c, s) else [False],
        speed=lambda c, s: 1.05 if s.pin else 1.0,
        doubt=0.04,
    ),
    Knob(
        "staged",
        "loader",
        lambda c, s, o: [False, True] if _worth_staging(c, s) else [False],
        learning=lambda c, s: "resized images are stored as JPEG at quality 95" if c.staged_share < 1 else None,
    ),
    Knob("prefetch", "loader", lambda c, s, o: [None, 2, 1] if s.workers and _tight_shm(c) else [None]),
    Knob("val_workers", "validation", lambda c, s, o: [None, *sorted({0, s.workers})] if s.workers else [None]),
    Knob("val_batch", "validation", lambda c, s, o: [None, s.rank_batch] if c.job.task != "obb" else [None]),
    Knob(
        "compile",
        "device",
        lambda c, s, o: [True] if c.job.arg("compile") else [False, True],
        stock=lambda c, s: True,
        speed=lambda c, s: 1.15 if s.compile and s.kind == "cuda" else 1.0,
        doubt=0.06,
        learning=lambda c, s: "each epoch's last, partial batch is dropped",
    ),
    Knob(
        "cudnn_benchmark", "device", _on_cuda(True), speed=lambda c, s: 1.03 if s.cudnn_benchmark else 1.0, doubt=0.04
    ),
    Knob(
        "tf32",
        "device",
        lambda c, s, o: [False, True] if s.amp == "off" and any(gpu.bf16 for gpu in c.gpus(s.devices)) else [False],
        speed=lambda c, s: 1.02 if s.tf32 else 1.0,
        doubt=0.02,
        learning=lambda c, s: "matrix products keep 10 bits of mantissa, as convolutions already do",
    ),
    Knob(
        "deterministic",
        "device",
        lambda c, s, o: [True, False] if o.nondeterministic and s.kind == "cuda" else [c.job.arg("deterministic")],
        stock=lambda c, s: True,
        speed=lambda c, s: 1.0 if s.deterministic else 1.05,
        doubt=0.04,
        learning=lambda c, s: "two runs with one seed no longer give the same weights",
    ),
)
BY_NAME = {knob.name: knob for knob in KNOBS}


def knob_is_stock(context: Context, knob: Knob, settings: Settings) -> bool:
    return knob.stock(context, settings) if knob.stock else getattr(settings, knob.name) == getattr(Settings, knob.name)


def is_stock(context: Context, settings: Settings) -> bool:
    return all(knob_is_stock(context, knob, settings) for knob in KNOBS)


def device_speed(context: Context, settings: Settings) -> float:
    return math.prod(knob.speed(context, settings) for knob in KNOBS)

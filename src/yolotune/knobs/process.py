"""Declares the knobs for the training process: its threads, its allocator and its cores."""

from yolotune.domain.job import Context
from yolotune.domain.options import Options
from yolotune.domain.settings import Settings
from yolotune.knobs.costs import rules
from yolotune.knobs.costs.priors import gain_seen_on_x86
from yolotune.knobs.declaration import ANY_CAUSE, FP32, ROUNDED, Cost, Knob

_CODE = "yolotune.training.appliers.process"
_FEW_CORES = 8  # the most threads that Ultralytics uses. More have not been timed, and may not help.


def thread_speed(context: Context, settings: Settings) -> float:
    cpu, threads = context.machine.cpu, rules.threads_of(context, settings)
    useful = min(threads, cpu.usable_physical / settings.ranks)
    crowding = min(1.0, cpu.usable / (threads * settings.ranks))  # OpenMP threads spin while they wait for each other
    return float(useful**0.68 * crowding) if settings.kind == "cpu" else 1.0


def _unless_stock(context: Context, settings: Settings, count: int | None) -> int | None:
    return None if count == context.machine.cpu.stock_threads and settings.ranks == 1 else count


def _thread_counts(context: Context, settings: Settings, options: Options) -> list[int | None]:
    if settings.kind != "cpu":
        return [None]
    cpu = context.machine.cpu
    totals = (cpu.usable_physical // 2, cpu.usable_physical, cpu.usable - settings.workers * settings.ranks, cpu.usable)
    counts = sorted({max(1, total // settings.ranks) for total in totals})
    return [_unless_stock(context, settings, count) for count in counts]


def _threads_after(context: Context, settings: Settings, moved: str) -> int | None:
    shared_out = max(1, context.machine.cpu.usable_physical // settings.ranks)
    return _unless_stock(
        context, settings, shared_out if (moved, settings.kind) == ("ranks", "cpu") else settings.threads
    )


def _threads_for_idle_cores(context: Context, settings: Settings) -> int | None:
    """Use a thread for every physical core of a small CPU. This needs no timing, because it adds only idle cores."""
    cpu = context.machine.cpu
    is_idle = settings.kind == "cpu" and cpu.stock_threads < cpu.usable_physical <= _FEW_CORES
    return cpu.usable_physical if is_idle else None


def keeps_freed_memory(settings: Settings) -> bool:
    """Return whether the allocator keeps freed memory. That uses more RAM, by an amount that cannot be projected."""
    return settings.allocator == "glibc"


def without_kept_memory(settings: Settings) -> Settings:
    return settings.but(allocator="default")


def _allocators(context: Context, settings: Settings, options: Options) -> list[str]:
    others = {"cpu": ["glibc"], "cuda": ["glibc", "expandable"]}.get(settings.kind, [])
    return ["default", *others * (context.machine.libc == "glibc")]


def _can_pin(context: Context, settings: Settings) -> bool:
    cpu = context.machine.cpu
    if cpu.affinity is None or len(cpu.affinity) > cpu.usable:  # under a quota, the cores are shared with others
        return False
    nodes = sum(bool(set(cores) & set(cpu.affinity)) for cores in cpu.numa.values())
    return nodes > 1 and (settings.kind == "cuda" or settings.ranks > 1)


THREADS = Knob(
    "threads",
    "device",
    "nothing",
    f"{_CODE}:Threads",
    _thread_counts,
    least=1,
    level="rounding",
    learning=lambda c, s: ROUNDED,
    untimed=_threads_for_idle_cores,
    follows=_threads_after,
    per_device=True,
    cost=Cost(device=thread_speed, spread=0.1),
    relieves={},
    rounding=lambda s: 8 * FP32,  # sums are split in other places
    words=lambda s: f"{s.threads} compute thread{'s' * (s.threads != 1)}" if s.threads else "the usual compute threads",
)

ALLOCATOR = Knob(
    "allocator",
    "device",
    "process",
    f"{_CODE}:Allocator",
    _allocators,
    level="nothing",
    untimed=lambda c, s: "glibc" if (s.kind, c.machine.is_x86, c.machine.libc) == ("cpu", True, "glibc") else "default",
    per_device=True,
    cost=Cost(
        # Fitted to the recorded coco grid.
        device=lambda c, s: gain_seen_on_x86(c, s, 1.08) if (s.allocator, s.kind) == ("glibc", "cpu") else 1.0,
        # A guess. A worker's images are large blocks too, and page faults cost most in a virtual machine.
        loader=lambda c, s: 1.2 if (s.allocator, s.kind, c.machine.is_x86) == ("glibc", "cuda", True) else 1.0,
        spread=0.04,
    ),
    relieves={"host_oom": 2, ANY_CAUSE: 3},
    words=lambda s: "freed memory is kept for reuse" if s.allocator == "glibc" else f"{s.allocator} GPU memory",
)

PIN = Knob(
    "pin",
    "device",
    "process",
    f"{_CODE}:Pin",
    lambda c, s, o: [False, True] if _can_pin(c, s) else [False],
    level="nothing",
    per_device=True,
    cost=Cost(
        device=lambda c, s: 1.05 if s.pin else 1.0,  # a guess
        spread=0.04,
    ),
    relieves={},
    words=lambda s: "each process keeps to its own cores",
)


def cost_of_page_faults(context: Context, settings: Settings) -> float:
    """Estimate the slowdown from page faults with this allocator, relative to the best one.

    glibc reuses a small batch's memory by default. It returns a full batch's large blocks to the system, unless it is
    told to keep them.
    """
    allocators = _allocators(context, settings, Options())
    best = max(ALLOCATOR.cost.device(context, settings.but(allocator=each)) for each in allocators)
    return best / ALLOCATOR.cost.device(context, settings)

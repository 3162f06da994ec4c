"""Declares the knobs for the batch size, and for the devices and processes that share a batch."""

from yolotune.domain.job import Context
from yolotune.domain.options import Options
from yolotune.domain.placement import parse_device
from yolotune.domain.settings import Settings
from yolotune.knobs.costs import rules
from yolotune.knobs.costs.priors import step_seconds
from yolotune.knobs.declaration import ANY_CAUSE, Argument, Cost, FailureContext, Knob, always, smaller
from yolotune.knobs.network import amp_speed

SMALLEST_BATCH = 8  # per rank; with fewer images, BatchNorm's statistics get worse
_CODE = "yolotune.training.appliers.model"


_LAUNCH_SECONDS = 0.06  # the time that Python takes to launch one step on a GPU, for any batch size


def batch_speed(context: Context, settings: Settings, launching_share: float = 1.0) -> float:
    """Estimate the relative speed at this batch size.

    A large batch spreads a step's fixed cost over more images. On a CPU, it also overflows the caches.
    """
    if settings.kind == "cuda":  # Python and the GPU work in parallel, and the slower one sets the pace
        launching = launching_share * _LAUNCH_SECONDS / settings.rank_batch
        computing = step_seconds(context, settings) / amp_speed(context, settings)
        return float(computing / (launching**3 + computing**3) ** (1 / 3))
    if settings.kind == "mps":
        return settings.rank_batch / (settings.rank_batch + 8)
    megapixels = settings.rank_batch * context.job.imgsz**2 / 1e6
    return float(megapixels / (megapixels + 0.04) / max(1.0, megapixels) ** 0.05)


def _batches(context: Context, settings: Settings, options: Options) -> list[int]:
    if context.job.has_mean_loss and context.job.arg("batch") >= 1 and not options.large_batch:
        return [rules.job_batch(context)]
    batches = rules.same_recipe_batches(context)
    batches += [2 * batches[-1], 4 * batches[-1]] * options.large_batch
    return [b for b in batches if SMALLEST_BATCH <= b <= context.data.train_images]


def _smaller_batches(failure: FailureContext) -> list[int]:
    """Return the batches to try after a failure, even below `SMALLEST_BATCH`. The last resort changes the recipe."""
    if failure.listed:
        return smaller(failure)
    same, half = rules.same_recipe_batches(failure.context), failure.now // 2
    return sorted((b for b in {*same, *[half] * (same[0] > half > 0)} if b < failure.now), reverse=True)


def _batch_norm(settings: Settings) -> str:
    return f"BatchNorm sees {settings.rank_batch} images at a time."


def _ranks_learning(context: Context, settings: Settings) -> str:
    shared = f"{settings.ranks} processes share each batch" if settings.ranks > 1 else "One process takes each batch"
    return f"{shared}. {_batch_norm(settings)}"


def _batch_learning(context: Context, settings: Settings) -> str:
    if settings.batch not in (same := rules.same_recipe_batches(context)):
        now = rules.effective_batch(context, settings.batch)
        return f"The effective batch goes from {same[-1]} to {now}, and weight decay scales with it."
    if context.job.has_mean_loss:
        return "This loss is a mean, so each update's size changes with the batch."
    return f"{_batch_norm(settings)} The effective batch is unchanged."


def _rank_counts(context: Context, settings: Settings, options: Options) -> list[int]:
    if settings.kind == "cuda":
        named = len(settings.device.split(","))
        return [named] if context.job.has_mean_loss else sorted({1, named})
    shared = settings.kind == "cpu" and not context.job.arg("rect")
    return [ranks for ranks in (1, 2, 4, 8) if ranks == 1 or (shared and ranks <= context.machine.cpu.usable_physical)]


BATCH = Knob(
    "batch",
    "device",
    "loader",
    f"{_CODE}:Batch",
    _batches,
    least=1,
    # -1 means AutoBatch. Its share of memory stays in the job's own `batch` argument.
    argument=Argument(
        lambda s, job: s.batch if s.batch > 0 else None, lambda value, s: int(value) if value >= 1 else -1
    ),
    stock=always,
    cost=Cost(device=batch_speed, spread=0.05),
    relieves={"gpu_oom": 1, "host_oom": 5, "shm": 5},
    lighter=_smaller_batches,
    learning=_batch_learning,
)

RANKS = Knob(
    "ranks",
    "device",
    "process",
    f"{_CODE}:Ranks",
    _rank_counts,
    least=1,
    stock=lambda c, s: s.ranks == 1 or s.kind == "cuda",
    per_device=True,
    cost=Cost(
        # The CPU's exponent was fitted to the recorded coco grid. The GPU's is a guess.
        device=lambda c, s: float(s.ranks ** (0.8 if s.kind == "cpu" else 0.9)),
        spread=0.08,
    ),
    relieves={"open_files": 2, ANY_CAUSE: 2, "host_oom": 4},
    learning=_ranks_learning,
    words=lambda s: f"{s.ranks} training processes" if s.ranks > 1 else "one training process",
)

DEVICE = Knob(
    "device",
    "device",
    "process",
    f"{_CODE}:Device",
    lambda c, s, o: ["cpu", "mps"] if c.machine.mps and c.job.device is None else [s.device],
    argument=Argument(lambda s, job: s.devices, lambda value, s: parse_device(value) or s.device),
    stock=always,
    cost=Cost(
        device=lambda c, s: 8.0 if s.kind == "mps" else 1.0,  # a guess, which is why the spread is wide
        spread=0.8,
    ),
    relieves={},
)

"""Moves through the search space without trials: away from an obstacle, or toward the best predicted settings."""

from collections.abc import Callable, Iterator

from yolotune import knobs
from yolotune.domain.settings import CORE, Settings
from yolotune.domain.trial import Status
from yolotune.knobs.batch import SMALLEST_BATCH
from yolotune.tuning.predict.rates import Rates
from yolotune.tuning.search import failures
from yolotune.tuning.search.space import Space

TIE = 0.015  # a difference in log time that counts as a tie: half of `LEAST_GAIN`
_SPARE_LOADER = 1.3  # workers are chosen for a loader this many times slower; a guess at how much its speed varies
_SHM_SAVERS = [knob.name for knob in knobs.remedies("shm") if knob.name not in CORE]
Obstacle = Callable[[Settings], tuple[Status, str] | None]


def step_down(space: Space, settings: Settings, obstacle: Obstacle) -> Settings | None:
    """Return the nearest settings that have no obstacle, making them lighter as needed. None if there are none."""
    paths: list[Iterator[Settings]] = [iter([settings])]
    seen: set[Settings] = set()
    while paths and len(seen) < 2000:
        if (current := next(paths[-1], None)) is None:
            paths.pop()
        elif current not in seen:
            seen.add(current)
            if not (against := obstacle(current)):
                return current if space.allows(current) else None
            paths.append(failures.steps_down(space, current, against[0]))
    return None


def with_workers(space: Space, settings: Settings, rates: Rates, obstacle: Obstacle) -> Settings:
    """Return the settings with the fewest workers that keep the device fed, with a margin, and that fit."""
    counts = sorted(space.values("workers", settings))
    times = [rates.job_seconds(settings.but(workers=count), _SPARE_LOADER) for count in counts]
    enough = next(i for i, seconds in enumerate(times) if seconds <= min(times) * (1 + TIE))
    for count in counts[enough::-1]:
        moved = space.move(settings, "workers", count)
        if not obstacle(moved):
            return moved
        for name in _SHM_SAVERS:
            least = min((value for value in space.values(name, moved) if value is not None), default=None)
            if (
                (against := obstacle(moved))
                and against[0] == "shm"
                and not obstacle(moved := space.move(moved, name, least))
            ):
                return moved
    return settings


def fitted(space: Space, settings: Settings, rates: Rates, obstacle: Obstacle) -> Settings:
    """Adjust the workers, and if needed the cache and the batch, to suit the other settings."""
    # Every rank holds its own RAM cache. Give up the cache if it would rule out more ranks.
    if settings.ranks > 1 and settings.cache == "ram" and (against := obstacle(settings)) and against[0] == "host_oom":
        others = (space.move(settings, "cache", cache) for cache in space.values("cache", settings))
        settings = min((other for other in others if not obstacle(other)), key=rates.job_seconds, default=settings)
    best = with_workers(space, settings, rates, obstacle)
    if not (obstacle(best) or (rates.loader_limited(best) and obstacle(best.but(workers=best.workers + 1)))):
        return best
    # A smaller batch may leave room for the model, or for the workers' queues.
    batches = (
        batch for batch in space.values("batch", settings) if SMALLEST_BATCH * settings.ranks <= batch < settings.batch
    )
    smaller = (with_workers(space, space.move(settings, "batch", batch), rates, obstacle) for batch in batches)
    return min(
        (s for s in (best, *smaller) if space.allows(s) and not obstacle(s)), key=rates.job_seconds, default=best
    )


def predicted_best(
    space: Space, start: Settings, rates: Rates, obstacle: Obstacle, time: Callable[[Settings], float]
) -> Settings:
    """Return the best settings that a greedy search finds on predictions alone. This saves a trial for each step."""
    best, context = start, space.context
    for _ in range(2 * len(knobs.KNOBS)):
        # A knob with a slow start is left for a trial of its own.
        quick = (
            s
            for k, s in space.neighbours(best)
            if k.cost.setup_seconds(context, s) <= k.cost.setup_seconds(context, best)
        )
        moves = (fitted(space, s, rates, obstacle) for s in quick)
        step = min((s for s in moves if not obstacle(s)), key=time, default=best)
        if time(step) > time(best) - 2 * TIE:
            break
        best = step
    return best

"""Steps through a space that need no trial: down from an obstacle, and up the rate model's predictions."""

from collections.abc import Callable

from yolotune.domain.settings import Settings
from yolotune.domain.trial import Status
from yolotune.search import failures
from yolotune.search.knobs import KNOBS
from yolotune.search.rates import Rates
from yolotune.search.space import Space

TIE = 0.015  # in log time
_SPARE_LOADER = 1.3
Obstacle = Callable[[Settings], tuple[Status, str] | None]


def step_down(space: Space, settings: Settings, obstacle: Obstacle) -> Settings | None:
    """The nearest lighter settings with nothing against them."""
    stack, seen = [settings], set()
    while stack and len(seen) < 2000:
        if (current := stack.pop()) not in seen:
            seen.add(current)
            if not (against := obstacle(current)):
                return current if space.allows(current) else None
            stack += reversed(list(failures.steps_down(space, current, against[0])))
    return None


def with_workers(space: Space, settings: Settings, rates: Rates, obstacle: Obstacle) -> Settings:
    """The fewest workers that feed the device with some to spare, and that fit."""
    options = []
    for workers in space.values("workers", settings):
        moved = space.move(settings, "workers", workers)
        against = obstacle(moved)
        fitted = step_down(space, moved, obstacle) if against and against[0] == "shm" else None if against else moved
        if fitted:
            options.append((rates.job_seconds(fitted, _SPARE_LOADER), fitted))
    fastest = min((seconds for seconds, _ in options), default=0.0)
    return next((option for seconds, option in options if seconds <= fastest * (1 + TIE)), settings)


def predicted_best(
    space: Space, start: Settings, rates: Rates, obstacle: Obstacle, time: Callable[[Settings], float]
) -> Settings:
    """Climb on predictions alone. One trial of where this ends saves one for each step on the way."""
    best = start
    for _ in range(2 * len(KNOBS)):
        moves = (
            with_workers(space, s, rates, obstacle) for _, s in space.neighbours(best) if not s.compile or best.compile
        )
        step = min((s for s in moves if not obstacle(s)), key=time, default=best)
        if time(step) > time(best) - TIE:
            break
        best = step
    return best

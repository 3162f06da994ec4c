"""The plans that were confirmed on this machine. A sweep of another job tries the nearest one's settings early."""

from dataclasses import dataclass

from yolotune.domain.job import Context
from yolotune.domain.settings import Settings
from yolotune.measure.history import History


@dataclass(frozen=True)
class Winner:
    task: str
    parameters: int
    imgsz: int
    settings: Settings


_HISTORY = History("winners", Winner, kept=20)
read = _HISTORY.read


def nearest(context: Context) -> Settings | None:
    """The latest of those whose step is most like this job's."""

    def unlikeness(winner: Winner) -> tuple[bool, ...]:
        job = context.job
        return winner.task != job.task, winner.parameters != context.parameters, winner.imgsz != job.imgsz

    found = min(reversed(read(_HISTORY.file(context))), key=unlikeness, default=None)
    return found.settings if found else None


def remember(context: Context, settings: Settings) -> None:
    winner = Winner(context.job.task, context.parameters, context.job.imgsz, settings)
    _HISTORY.write(file := _HISTORY.file(context), [*read(file), winner])

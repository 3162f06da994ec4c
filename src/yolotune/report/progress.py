"""How a sweep tells of its progress."""

from yolotune.domain.job import Context
from yolotune.domain.trial import Measure, Request, Trial


class Progress:
    """Says nothing. Subclass it to follow a sweep."""

    def say(self, message: str) -> None:
        """Something that the user should know now."""

    def begin(self, context: Context, deadline: float) -> None:
        """The job is resolved. `deadline` is in `time.monotonic()` seconds."""

    def running(self, request: Request) -> None:
        """A trial starts."""

    def tick(self) -> None:
        """Called about ten times a second while it runs."""

    def finished(self, trial: Trial) -> None:
        """It has ended."""


def reported(measure: Measure, progress: Progress, request: Request) -> Trial:
    progress.running(request)
    progress.finished(trial := measure(request))
    return trial

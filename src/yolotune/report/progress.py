"""The interface through which a sweep reports its progress."""

from yolotune.domain.job import Context
from yolotune.domain.trial import Measure, Request, Trial


class Progress:
    """A progress listener that does nothing. Subclass it to follow a sweep."""

    def say(self, message: str) -> None:
        """Show a message that the user should see now."""

    def begin(self, context: Context, deadline: float) -> None:
        """Called once the job is set up, before its first trial. `deadline` is in `time.monotonic()` seconds."""

    def running(self, request: Request) -> None:
        """Called when a trial starts."""

    def tick(self) -> None:
        """Called about ten times a second while a trial runs."""

    def finished(self, trial: Trial) -> None:
        """Called when a trial has ended."""


def reported(measure: Measure, progress: Progress, request: Request) -> Trial:
    progress.running(request)
    progress.finished(trial := measure(request))
    return trial

"""Shows progress on the terminal: a line for each finished trial, above a live view of the best so far."""

import time
from collections.abc import Sequence
from typing import TypeVar

from rich.live import Live
from rich.text import Text

from yolotune.domain.job import Context
from yolotune.domain.messages import STDERR
from yolotune.domain.settings import Settings
from yolotune.domain.shell import printable
from yolotune.domain.trial import STRESS_TEST, Request, Trial
from yolotune.domain.units import duration
from yolotune.report import words
from yolotune.report.progress import Progress
from yolotune.report.terminal import Screen

_Self = TypeVar("_Self", bound="TerminalProgress")


class TerminalProgress(Progress):
    """Prints a sweep's progress to standard error. The live view appears only if that is a terminal."""

    _file: object = None

    def __init__(self, doing: str = "Loading torch and reading the dataset") -> None:
        self._screen = Screen(stderr=True, file=self._file)
        self._live = Live(
            Text(doing),
            console=self._screen.console,
            auto_refresh=False,
            transient=True,
            redirect_stderr=not self._file,
        )
        self._deadline = self._drawn = 0.0
        self._doing = ""
        self._trials: list[Trial] = []

    def __enter__(self: _Self) -> _Self:
        if self._screen.console.is_terminal:
            self._live.start(refresh=True)
        return self

    def __exit__(self, *error: object) -> None:
        self._live.stop()

    def show(self, lines: Sequence[str]) -> None:
        if self._live.is_started:
            text = "\n".join(printable(line) for line in lines if line)
            self._live.update(Text(text, "cyan", no_wrap=True, overflow="ellipsis"), refresh=True)

    def _named(self, settings: Settings) -> str:
        """Label settings by how they differ from the first trial's, which are the user's own."""
        changed = settings.differences(self._trials[0].requested) if self._trials else {}
        listed = (f"{name}={','.join(v) if isinstance(v, tuple) else v}" for name, v in changed.items())
        return " ".join(listed) or ("your settings" if self._trials else f"your settings: {settings}")

    def say(self, message: str) -> None:
        self._screen.paragraph(message, "yellow")

    def begin(self, context: Context, deadline: float) -> None:
        self._deadline = deadline
        for line in words.job_lines(context):
            self._screen.paragraph(line)

    def running(self, request: Request) -> None:
        doing = {"screen": "Timing", STRESS_TEST: "Stress-testing", "confirm": "Confirming"}[request.purpose]
        self._doing, self._drawn = f"{doing} {self._named(request.settings)}", 0.0

    def tick(self) -> None:
        if self._doing and (now := time.monotonic()) - self._drawn >= 1:
            self._drawn = now
            self.show(
                [self._doing, f"{words.best_so_far(self._trials)} ({words.time_left(self._deadline - now)})".strip()]
            )

    def finished(self, trial: Trial) -> None:
        outcome = "passed" if trial.purpose == STRESS_TEST else f"a projected {duration(trial.epoch_seconds)} an epoch"
        purpose = f"{words.plain_word(trial.purpose)}: " * (trial.purpose != "screen")
        line = f"{outcome if trial.ok else trial.status:>17}  {purpose}{self._named(trial.requested)}"
        self._screen.paragraph(line + " (from the journal)" * trial.reused, "dim" if trial.ok else "red", hanging=19)
        if not trial.ok:
            self._screen.paragraph(f"{trial.message} {trial.remedy} Log: {trial.log}", "red", indent=4)
        self._trials.append(trial)


class BriefProgress(TerminalProgress):
    """Shows only the live view, and leaves no lines behind."""

    _file = STDERR

    def say(self, message: str) -> None:
        pass

    def begin(self, context: Context, deadline: float) -> None:
        self._deadline = deadline

    def finished(self, trial: Trial) -> None:
        self._trials.append(trial)

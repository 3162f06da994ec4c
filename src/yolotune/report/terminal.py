"""Terminal output. Users' text is never read as markup, and piped output is plain and unwrapped."""

import time
from collections.abc import Iterable, Sequence
from pathlib import Path

from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

from yolotune.domain.job import Context
from yolotune.domain.machine import Machine
from yolotune.domain.result import Finding, Recommendation, Result, Verification
from yolotune.domain.trial import STRESS_TEST, Request, Trial
from yolotune.domain.units import duration
from yolotune.report import words
from yolotune.report.progress import Progress

_SEVERITY = {"error": "bold red", "warning": "yellow", "info": "cyan"}


class Screen:
    def __init__(self, stderr: bool = False) -> None:
        self.console = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
        if not self.console.is_terminal:
            self.console.width = 1000

    def line(self, text: str = "", style: str = "") -> None:
        self.console.print(Text(words.printable(text), style), soft_wrap=True)

    def table(self, columns: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
        """Columns that say nothing in any row are left out."""
        cells = [[words.printable(cell) for cell in row] for row in rows]
        kept = [i for i in range(len(columns)) if any(row[i] not in {"", "-"} for row in cells)]
        table = Table(box=None, pad_edge=False, show_header=any(columns), padding=(0, 1, 0, 0), header_style="bold")
        for index in kept:
            wraps = any(len(row[index]) > 16 for row in cells)
            table.add_column(Text(columns[index] + " "), overflow="fold", no_wrap=not wraps)
        for row in cells:
            table.add_row(*(Text(row[index] + " ") for index in kept))
        self.console.print(table)

    def machine(self, machine: Machine) -> None:
        self.table(
            ("", "", ""),
            [(name, value, source and f"({source})") for name, value, source in words.machine_rows(machine)],
        )

    def findings(self, findings: Iterable[Finding]) -> None:
        for finding in findings:
            self.line(f"{finding.severity} [{finding.id}] {finding.message}", _SEVERITY[finding.severity])
            self.line(f"    {finding.fix}")

    def recommendation(self, advice: Recommendation, out: Path | None) -> None:
        for line in words.job_lines(advice):
            self.line(line)
        self.line()
        self.line("An estimate: nothing was trained. `yolotune sweep` measures.", "bold")
        self.table(
            ("", "", ""), [(name, str(getattr(advice.settings, name)), why) for name, why in advice.reasons.items()]
        )
        if out:
            self.line(f"Wrote {out}")

    def verification(self, outcome: Verification) -> None:
        def number(value: float | None) -> str:
            return "-" if value is None else f"{value:.2g}"

        rows = [(c.name, c.status, number(c.deviation), number(c.tolerance), c.reason) for c in outcome.checks]
        self.table(("check", "status", "deviation", "tolerance", ""), rows)
        for note in outcome.notes:
            self.line(note, "dim")
        if not outcome.differs:
            self.line("It trains as plain Ultralytics does, to within rounding.", "bold")

    def verdict(self, result: Result, said: Sequence[str] = ()) -> None:
        """`said` are the notes that the reader has already seen."""
        self.line()
        self.table(words.TRIAL_COLUMNS, [words.trial_row(n, trial) for n, trial in enumerate(result.trials, 1)])
        self.line()
        self.findings(result.findings)
        for note in result.notes:
            if note not in said:
                self.line(note)
        self.line()
        self.line(
            "Interrupted. This is what was known; the same command resumes."
            if result.interrupted
            else words.headline(result),
            "bold",
        )
        answers = words.answers(result)
        self.table(words.ANSWER_COLUMNS, words.answer_rows(result))
        self.line(
            f"Epoch and job times are projected from bursts{', on a simulated device' * result.simulated}.", "dim"
        )
        for name, answer in answers.items():
            self.line(f"{name + ':':<10}{answer.settings}")
        for line in words.limit_lines(result):
            self.line(line)
        if result.plan:
            self.line(f"The plan's epoch: {words.split_line(result.plan.split)}.")
            self.line(words.stability(result), "dim")

    def next_steps(self, result: Result, written: Sequence[Path]) -> None:
        self.line()
        self.line(f"Wrote {', '.join(map(str, written))} in {duration(result.elapsed_seconds)}.")
        for when, commands in words.next_commands(result, *written[:2]):
            self.line(f"{when}:")
            for command in commands:
                self.line(f"    {command}", "bold green")


class TerminalProgress(Progress):
    """A line for each finished trial on standard error, and on a terminal a live one beneath them."""

    def __init__(self, doing: str = "Loading torch and reading the dataset") -> None:
        self._screen = Screen(stderr=True)
        self._live = Live(
            Text(doing),
            console=self._screen.console,
            auto_refresh=False,
            transient=True,
        )
        self._deadline = self._drawn = 0.0
        self._doing = ""
        self._count = 0
        self.said: list[str] = []

    def __enter__(self) -> "TerminalProgress":
        if self._screen.console.is_terminal:
            self._live.start(refresh=True)
        return self

    def __exit__(self, *error: object) -> None:
        self._live.stop()

    def _left(self) -> str:
        return words.time_left(self._deadline - time.monotonic())

    def say(self, message: str) -> None:
        if self._screen.console.is_terminal:  # where output is piped, the verdict must stand on its own
            self.said.append(message)
        self._screen.line(message, "yellow")

    def begin(self, context: Context, deadline: float) -> None:
        self._deadline = deadline
        for line in words.job_lines(context):
            self._screen.line(line)

    def running(self, request: Request) -> None:
        self._count += 1
        self._doing, self._drawn = f"trial {self._count}, {words.plain_word(request.purpose)}: {request.settings}", 0.0

    def tick(self) -> None:
        if self._live.is_started and time.monotonic() - self._drawn >= 1:
            self._drawn = time.monotonic()
            self._live.update(
                Text(f"{self._left()}; {self._doing}", "cyan", no_wrap=True, overflow="ellipsis"), refresh=True
            )

    def finished(self, trial: Trial) -> None:
        outcome = "passed" if trial.purpose == STRESS_TEST else f"{trial.images_per_second or 0:.1f} images/s"
        if not trial.ok:
            outcome = f"{trial.status}: {trial.message} {trial.remedy} Log: {trial.log}"
        self._screen.line(
            f"[{self._left()}] {self._doing} -> {outcome}{' (from the journal)' * trial.reused}",
            "dim" if trial.ok else "red",
        )


class BriefProgress(TerminalProgress):
    """Only the live line."""

    def say(self, message: str) -> None:
        pass

    def begin(self, context: Context, deadline: float) -> None:
        self._deadline = deadline

    def finished(self, trial: Trial) -> None:
        pass

"""Shows progress and results in a Jupyter or Colab notebook."""

import contextlib
import html
import sys
import time
from collections.abc import Iterator
from typing import Any

from yolotune.domain.job import Context
from yolotune.domain.result import Result
from yolotune.domain.shell import printable
from yolotune.domain.trial import Request, Trial
from yolotune.report import words
from yolotune.report.progress import Progress


def _kernel() -> Any:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return shell if hasattr(shell, "kernel") else None


class NotebookProgress(Progress):
    """Shows a sweep's progress in one notebook output, which is updated in place."""

    def __init__(self, remarks: bool = True) -> None:
        self._remarks, self._deadline, self._drawn = remarks, 0.0, 0.0
        self._trials: list[Trial] = []
        self._doing = "Loading torch and reading the dataset"
        self._output = sys.modules["IPython.display"].display({"text/plain": self._doing}, raw=True, display_id=True)

    def say(self, message: str) -> None:
        if self._remarks:
            print(printable(message), flush=True)

    def begin(self, context: Context, deadline: float) -> None:
        self._deadline = deadline

    def running(self, request: Request) -> None:
        self._doing = f"Trial {len(self._trials) + 1}, {words.plain_word(request.purpose)}: {request.settings}"
        self._drawn = 0.0

    def finished(self, trial: Trial) -> None:
        self._trials.append(trial)

    def tick(self) -> None:
        if time.monotonic() - self._drawn >= 1:
            self._drawn = time.monotonic()
            lines = f"{self._doing} ({words.time_left(self._deadline - self._drawn)})", words.best_so_far(self._trials)
            self._output.update({"text/plain": "\n".join(filter(None, lines))}, raw=True)

    def end(self) -> None:
        self._output.update({"text/plain": f"Ran {len(self._trials)} trials."}, raw=True)


def _inline(result: Result) -> str:
    """Return the report inside an iframe, so that its styles and the notebook's do not affect each other."""
    from yolotune.report.page import render

    page = html.escape(render(result, command="yolotune.train(result)"))
    return f'<iframe sandbox title="yolotune" srcdoc="{page}" style="width: 100%; height: 640px; border: 0"></iframe>'


@contextlib.contextmanager
def default_progress(given: Progress | None) -> Iterator[Progress]:
    """Yield the given progress listener, or else a default one, which is silent outside a notebook.

    In a notebook, also make a `Result` display as the HTML report.
    """
    if shell := _kernel():
        shell.display_formatter.formatters["text/html"].for_type(Result, _inline)
    if given or not shell:
        yield given or Progress()
        return
    progress = NotebookProgress()
    try:
        yield progress
    finally:
        progress.end()


@contextlib.contextmanager
def brief_progress() -> Iterator[Progress]:
    """Yield the progress listener for tuning before a run: a temporary live view, without per-trial lines."""
    from yolotune.report.live import BriefProgress

    with contextlib.ExitStack() as held:
        if _kernel():
            held.callback((progress := NotebookProgress(remarks=False)).end)
            yield progress
        else:
            yield held.enter_context(BriefProgress())

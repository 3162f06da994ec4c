"""Keeps trial processes alive for reuse, by the rules in `tuning/predict/processes.py`.

On a GPU, starting the process is nearly all of a trial's time.
"""

from collections.abc import Sequence

from yolotune.domain.job import Context
from yolotune.domain.protocol import TrialSpec
from yolotune.domain.trial import Request, Scope, Trial
from yolotune.tuning.measure.children import Child, Children
from yolotune.tuning.predict.processes import Process, Processes


class Pool:
    def __init__(self, context: Context, children: Children) -> None:
        self._children, self._processes = children, Processes(context)
        self._live: dict[Process, Child] = {}

    @property
    def size(self) -> int:
        return len(self._live)

    def _tidy(self) -> None:
        for process in self._live.keys() - set(self._processes.alive):
            self._children.end(self._live.pop(process))

    def find(self, request: Request) -> Process | None:
        for process, child in self._live.items():
            if child.has_ended():  # it died while it was idle
                self._processes.end(process)
        return self._processes.find(request.settings, request.process)[0]

    def take(self, request: Request, trials: Sequence[Trial]) -> tuple[Process, Scope]:
        """Return the process for a request and what it must rebuild. End other processes if it needs their memory."""
        taken = self._processes.take(request, trials)
        self._tidy()
        return taken

    def send(self, process: Process, spec: TrialSpec) -> Child:
        if process in self._live:
            self._live[process].send(spec)
        else:
            self._live[process] = self._children.start("trial", spec, spec.request.settings.ranks)
        return self._live[process]

    def ended(self, process: Process, trial: Trial) -> None:
        self._processes.ended(process, trial)
        self._tidy()

    def clear(self) -> None:
        self._processes.alive.clear()
        self._tidy()

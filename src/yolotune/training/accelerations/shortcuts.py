"""Faster functions that run in a loader's workers, and compare themselves with the plain ones there.

They are pure, so an audit draws no random number and runs none of the user's code.
"""

import contextlib
from collections import defaultdict
from collections.abc import Callable
from typing import Any, ClassVar

from yolotune.training.accelerations import Accelerator
from yolotune.training.accelerations.checks import compare
from yolotune.training.accelerations.checks.audit import Audit
from yolotune.training.compat import datasets, loaders
from yolotune.training.overrides import override
from yolotune.training.switch import Switch

_ON_THE_DATASET = "_yolotune_shortcuts"


class Shortcuts(Switch):
    """One dataset's switch for them, and what their audits have found in any process."""

    def __init__(self, dataset: Any) -> None:
        super().__init__()
        self.passed, self.failed = Switch(), Switch()
        self._audits: dict[str, Audit] = defaultdict(Audit)
        override(dataset, _ON_THE_DATASET, self)

    @property
    def in_use(self) -> bool:
        return self.on and not self.failed.on

    def take(self, name: str, ours: Callable[[], Any], plain: Callable[[], Any]) -> Any:
        """Return the result of `ours`. Once any shortcut has raised or failed an audit, return that of `plain`."""
        if not self.in_use:
            return plain()
        audit = self._audits[name]
        audit.on = True
        with contextlib.suppress(Exception):
            result = ours()
            if not audit.is_due():
                return result
            if compare.identical(result, plain()):
                self.passed.turn(True)
                return result
        result = plain()  # if this raises too, the fault is in the data
        self.failed.turn(True)
        return result


class InTheLoader(Accelerator):
    """An acceleration whose `attach` returns `Shortcuts`. It reports the workers' audits."""

    rehearsed = False
    results: ClassVar[str]
    """What its shortcuts make, in a word."""

    def datasets(self) -> list[Any]:
        return [datasets.innermost(loader.dataset) for loader in loaders.of(self.trainer)]

    def shortcuts(self) -> list[Shortcuts]:
        return [found for dataset in self.datasets() if (found := getattr(dataset, _ON_THE_DATASET, None))]

    def after_callbacks(self, trainer: Any, event: str) -> None:
        for each in self.shortcuts():
            if each.passed.on or each.failed.on:
                self.audit.require_same(self.results, not each.failed.on)

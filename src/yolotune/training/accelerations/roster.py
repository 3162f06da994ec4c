"""Which of a run's accelerations are on, how often each has run, and why any is off."""

import gc
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from yolotune.domain.trial import Check, Usage
from yolotune.training import device
from yolotune.training.accelerations import Accelerator
from yolotune.training.accelerations.checks.audit import severity
from yolotune.training.accelerations.checks.rehearsal import failed
from yolotune.training.accelerations.state import workspace
from yolotune.training.compat import loaders
from yolotune.training.switch import Switch

ATTACHED = "_yolotune_attached"  # on a dataset: each acceleration's switch, or why it has none


@dataclass
class Entry:
    """The record of one acceleration: its state, its counts and its check."""

    name: str
    accelerator: Accelerator
    in_step: bool
    holds_memory: bool
    """Whether it needs more of the device's memory than plain training."""
    on: bool = False
    ran: int = 0
    fell_back: int = 0
    reason: str = ""
    check: Check | None = None
    """The check before the run, or the failure that turned the acceleration off."""
    said: set[str] = field(default_factory=set)

    def usage(self) -> Usage:
        audited = self.accelerator.audit.worst
        checks = filter(None, (self.check, audited and replace(audited, name=self.name)))
        check = max(checks, key=lambda each: (not each.passed, severity(each)), default=None)
        ran, fell_back = self.accelerator.own_counts() or (self.ran, self.fell_back)
        return Usage(self.name, ran, fell_back, self.reason, check, self.accelerator.counted)


class Roster:
    def __init__(self, say: Callable[[str], None]) -> None:
        self._say = say
        self.entries: list[Entry] = []
        self.trainer: Any = None

    @property
    def on(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.on]

    @property
    def accelerators(self) -> list[Accelerator]:
        return [entry.accelerator for entry in self.on]

    def retire(self, entry: Entry, check: Check) -> None:
        """Record why an acceleration is off for the rest of the run, and tell the user."""
        entry.check, entry.reason = check, check.reason
        self._say(f"{entry.name} is off, and plain Ultralytics does its work: {check.reason}")

    def review(self, is_next: Callable[[Entry], bool] = lambda entry: True) -> None:
        """Turn off each acceleration that now depends on the user's code. A step reviews each only before it works."""
        for entry in filter(is_next, self.on):
            if reason := entry.accelerator.dependencies.reason():
                self.turn(entry, False)
                self.retire(entry, Check(entry.name, "unavailable", reason=reason))

    def free_memory(self) -> None:
        if self.trainer is not None:
            workspace.of(self.trainer).give_up_memory()
            gc.collect()
            device.empty_cache(self.trainer.device)

    def give_up_memory(self, error: Exception) -> bool:
        """Turn off the accelerations that hold memory, and return whether there were any."""
        holders = [entry for entry in self.on if entry.holds_memory]
        for entry in holders:
            self.drop(entry, error)
        self.free_memory()
        return bool(holders)

    def attached(self, entry: Entry) -> list[Switch | str | None]:
        return [getattr(loader.dataset, ATTACHED, {}).get(entry.name) for loader in loaders.of(self.trainer)]

    def turn(self, entry: Entry, on: bool) -> None:
        entry.on = False
        if on:
            entry.accelerator.install()
        else:
            entry.accelerator.undo()
        entry.on = on
        self.turn_in_the_loaders(entry, on)

    def turn_in_the_loaders(self, entry: Entry, on: bool) -> None:
        for switch in self.attached(entry):
            if isinstance(switch, Switch):
                switch.turn(on)

    def count_all(self, counted: str) -> None:
        for entry in self.entries:
            if entry.accelerator.counted == counted:
                self._count(entry)

    def _count(self, entry: Entry) -> None:
        fallback_reason = entry.accelerator.fallback_reason if entry.on else None
        ran = entry.on and fallback_reason is None
        entry.ran, entry.fell_back = entry.ran + ran, entry.fell_back + (not ran)
        line = (
            f"leaves its work to plain Ultralytics for as long as {fallback_reason}"
            if fallback_reason
            else entry.accelerator.remark()
        )
        if line and line not in entry.said:
            entry.said.add(line)
            self._say(f"{entry.name} {line}")

    def drop(self, entry: Entry, error: Exception) -> None:
        self.turn(entry, False)
        self.retire(entry, failed(entry.name, error))

"""Watches a child until it has answered, hangs, or is about to harm the machine."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from yolotune.domain.machine import Machine
from yolotune.domain.trial import Status
from yolotune.domain.units import MIB, size
from yolotune.probe.cgroup import Cgroups
from yolotune.probe.memory import available_now, probe_shm
from yolotune.tuning.measure import causes
from yolotune.tuning.measure.children import Child

# Memory has been seen to grow by 2.5 GiB/s, which is 256 MiB between two polls.
_PERIOD = 0.1
_RESERVE = 640 * MIB
_GROWTH = 4 * MIB  # RAM growth that counts as progress: a process that is starting adds more, and a hung one none


@dataclass(frozen=True)
class Limits:
    """A child's time limits, in seconds."""

    budget: float
    stall: float
    overdue: float = math.inf
    """The time after which the child is stopped, even if it is making progress."""


@dataclass(frozen=True)
class Watched:
    status: Status
    message: str
    ram_bytes: int
    """The largest fall in available memory."""
    shm_bytes: int | None


class _Progress:
    """Detects a hung child. Progress is a new event, or growing memory, since a child that is starting sends none."""

    def __init__(self, child: Child, stall: float) -> None:
        self._child, self._stall = child, stall
        self._moved = self._looked = time.monotonic()
        self._longest, self._ram = 0.0, math.inf

    def stalled_for(self, sent_events: bool) -> float | None:
        now, patience = time.monotonic(), max(self._stall, 5 * self._longest)
        if sent_events:
            self._longest, self._moved, self._ram = max(self._longest, now - self._moved), now, math.inf
        elif now - max(self._moved, self._looked) > patience / 4:
            self._looked, ram = now, self._child.ram_bytes()
            if ram is not None:
                self._moved = now if ram > self._ram + _GROWTH else self._moved
                self._ram = ram
        quiet = now - self._moved
        # A large model's step can take minutes on a CPU. But a hung GPU rank also spins, so CPU use only extends the
        # wait.
        return quiet if quiet > patience and (quiet > 10 * patience or not self._child.may_be_computing()) else None


def watch(
    child: Child, machine: Machine, limits: Limits, tick: Callable[[], None], ram_before: int | None = None
) -> Watched:
    """Wait until the child answers, fails or passes a limit, and return the outcome.

    `ram_before` is the RAM that was available before any of the live children started.
    """
    cgroups = Cgroups()
    ram_least = available_now(cgroups)
    ram_before = max(ram_least, ram_before or 0)
    shm_before = shm_least = probe_shm().free_bytes
    room = min(ram_before, machine.memory.available_bytes)  # the probe also knows of limits that nothing enforces
    allowed = room - min(max(_RESERVE, room // 20), room // 4)
    start, progress, seen = time.monotonic(), _Progress(child, limits.stall), ""

    def outcome(sent_events: bool) -> tuple[Status, str] | None:
        if child.log != seen and (found := causes.fatal(child.log)):
            return found
        if child.succeeded:
            return "ok", ""
        if child.failures:
            time.sleep(_PERIOD)  # the other ranks fail next, and the first cause may not be in the log yet
            child.poll()
            first = min(child.failures, key=lambda state: "error" in state)
            return causes.of_failure(child.log, first.get("error"), first.get("exit"), machine.open_files)
        if ram_before - ram_least > allowed:
            return "host_oom", f"Ended at {size(ram_before - ram_least)} of RAM, with {size(room)} available."
        if quiet := progress.stalled_for(sent_events):
            return causes.diagnose(child.log) or ("timeout", f"No progress for {quiet:.0f} s.")
        if (took := time.monotonic() - start) > limits.overdue:
            return causes.diagnose(child.log) or ("timeout", f"Ended after {took:.0f} s, far longer than expected.")
        return ("budget", f"Still running after {took:.0f} s.") if took > limits.budget else None

    while True:
        sent_events = child.poll()
        ram_least = min(ram_least, available_now(cgroups))
        if shm_least is not None and (shm_now := probe_shm().free_bytes) is not None:
            shm_least = min(shm_least, shm_now)
        if ended := outcome(sent_events):
            shm = None if shm_before is None or shm_least is None else shm_before - shm_least
            return Watched(*ended, ram_before - ram_least, shm)
        seen = child.log
        tick()
        time.sleep(_PERIOD)

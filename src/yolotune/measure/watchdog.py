"""Watches a child until it ends, hangs, or is about to harm the machine."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from yolotune.domain.machine import Machine
from yolotune.domain.trial import Status
from yolotune.domain.units import MIB, size
from yolotune.measure import causes
from yolotune.measure.children import Child
from yolotune.probe.cgroup import Cgroups
from yolotune.probe.memory import available_now, probe_shm

# Memory has been seen to grow by 2.5 GiB/s, which is 256 MiB between two looks.
_PERIOD = 0.1
_RESERVE = 640 * MIB


@dataclass(frozen=True)
class Watched:
    status: Status
    message: str
    ram_bytes: int
    """The largest fall in available memory."""
    shm_bytes: int | None


def watch(child: Child, machine: Machine, limit: float, stall: float, tick: Callable[[], None]) -> Watched:
    """Always ends the child, even when interrupted."""
    cgroups = Cgroups()
    ram_before = ram_least = available_now(cgroups)
    shm_before = shm_least = probe_shm().free_bytes
    room = min(ram_before, machine.memory.available_bytes)  # the probe also knows of limits that nothing enforces
    allowed = room - min(max(_RESERVE, room // 20), room // 4)
    start = moved = time.monotonic()
    longest, seen = 0.0, ""

    def outcome() -> tuple[Status, str] | None:
        now = time.monotonic()
        if child.log != seen and (found := causes.fatal(child.log)):
            return found
        if child.succeeded:
            return "ok", ""
        if child.failures:
            time.sleep(_PERIOD)  # the other ranks fail in its wake, and the first cause may be in the log by now
            child.poll()
            first = min(child.failures, key=lambda state: "error" in state)
            return causes.of_failure(child.log, first.get("error"), first.get("exit"), machine.open_files)
        if ram_before - ram_least > allowed:
            return "host_oom", f"Ended at {size(ram_before - ram_least)} of RAM, with {size(room)} available."
        patience = max(stall, 5 * longest)
        # One step of a large model can take minutes on a CPU. A hung GPU rank spins too, so computing only buys time.
        if now - moved > patience and (now - moved > 10 * patience or not child.computing()):
            return causes.diagnose(child.log) or ("timeout", f"No progress for {now - moved:.0f} s.")
        return ("budget", f"Still running after {now - start:.0f} s.") if now - start > limit else None

    try:
        while True:
            if child.poll():
                longest, moved = max(longest, time.monotonic() - moved), time.monotonic()
            ram_least = min(ram_least, available_now(cgroups))
            if shm_least is not None:
                shm_least = min(shm_least, probe_shm().free_bytes or 0)
            if ended := outcome():
                shm = None if shm_before is None or shm_least is None else shm_before - shm_least
                return Watched(*ended, ram_before - ram_least, shm)
            seen = child.log
            tick()
            time.sleep(_PERIOD)
    finally:
        child.end()

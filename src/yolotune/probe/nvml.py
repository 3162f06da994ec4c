"""Makes all calls to NVML. A query that the driver cannot answer returns None."""

import contextlib
from collections.abc import Iterator
from typing import Any

import pynvml

# nvmlClocksEventReasons bits. A power cap (0x4) is how a busy GPU normally runs, and is left out.
_SLOWDOWNS = {0x8: "hardware slowdown", 0x20: "thermal (software)", 0x40: "thermal (hardware)", 0x80: "power brake"}
# What recent pynvml raises where an old driver lacks a function. It is no `NVMLError`.
_OLD_DRIVER = getattr(pynvml, "NVMLLibraryMismatchError", pynvml.NVMLError)


def query(name: str, *args: Any) -> Any:
    try:
        value = getattr(pynvml, name)(*args)
    except (pynvml.NVMLError, _OLD_DRIVER, AttributeError, UnicodeDecodeError):  # WSL may give names that are no text
        return None
    return value.decode(errors="replace") if isinstance(value, bytes) else value


@contextlib.contextmanager
def session() -> Iterator[bool]:
    """Initialise NVML for the block, and yield whether there is a driver to ask."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        yield False
        return
    try:
        yield True
    finally:
        query("nvmlShutdown")


def handles() -> list[Any]:
    """Return a handle for each card in NVML's order, with None for a card that cannot be reached."""
    return [query("nvmlDeviceGetHandleByIndex", index) for index in range(query("nvmlDeviceGetCount") or 0)]


def utilisation(handle: Any) -> int | None:
    return getattr(query("nvmlDeviceGetUtilizationRates", handle), "gpu", None)


def slowdowns(handle: Any) -> tuple[str, ...]:
    reasons = query("nvmlDeviceGetCurrentClocksEventReasons", handle)
    if reasons is None:
        reasons = query("nvmlDeviceGetCurrentClocksThrottleReasons", handle) or 0
    return tuple(name for bit, name in _SLOWDOWNS.items() if reasons & bit)

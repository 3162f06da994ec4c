"""Samples the GPUs while a trial runs."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from yolotune.domain.machine import Gpu
from yolotune.domain.trial import Telemetry
from yolotune.probe import nvml

_PERIOD = 0.25  # NVML itself averages utilisation over 1/6 to 1 s


@dataclass(frozen=True)
class _Reading:
    time: float
    values: Telemetry
    """The readings. Here `joules` is the energy counter's running total, not a difference."""


def _over(values: Sequence[Any], combine: Callable[[list[Any]], Any], scale: float = 1) -> Any:
    known = [value for value in values if value is not None]
    return combine(known) * scale if known else None


class Sampler:
    """Collects GPU readings, and summarises them over a time span. Use it inside `nvml.session()`."""

    def __init__(self, gpus: Sequence[Gpu], clock: Callable[[], float] = time.time) -> None:
        found = (nvml.query("nvmlDeviceGetHandleByUUID", gpu.uuid) for gpu in gpus if gpu.uuid)
        self._handles = [handle for handle in found if handle is not None]
        self._clock = clock
        self._readings: list[_Reading] = []

    def _ask(self, name: str, *args: Any) -> list[Any]:
        return [nvml.query(name, handle, *args) for handle in self._handles]

    def sample(self) -> None:
        if not self._handles or (self._readings and self._clock() - self._readings[-1].time < _PERIOD):
            return
        values = Telemetry(
            utilisation=_over([nvml.utilisation(handle) for handle in self._handles], fmean),
            memory_bytes=_over([getattr(pool, "used", None) for pool in self._ask("nvmlDeviceGetMemoryInfo")], max),
            watts=_over(self._ask("nvmlDeviceGetPowerUsage"), sum, 1e-3),
            joules=_over(self._ask("nvmlDeviceGetTotalEnergyConsumption"), sum, 1e-3),
            celsius=_over(self._ask("nvmlDeviceGetTemperature", 0), max),
            throttle=tuple(reason for handle in self._handles for reason in nvml.slowdowns(handle)),
            pcie_generation=_over(self._ask("nvmlDeviceGetCurrPcieLinkGeneration"), min),
            pcie_width=_over(self._ask("nvmlDeviceGetCurrPcieLinkWidth"), min),
        )
        self._readings.append(_Reading(self._clock(), values))

    def during(self, start: float, end: float) -> Telemetry | None:
        inside = [reading for reading in self._readings if start <= reading.time <= end]
        if not inside:
            return None
        values = [reading.values for reading in inside]
        watts = _over([v.watts for v in values], fmean)
        first, last = values[0].joules, values[-1].joules
        if first is not None and last is not None and last > first:  # the counter misses nothing between samples
            watts = (last - first) / (inside[-1].time - inside[0].time)
        reasons = dict.fromkeys(reason for v in values for reason in v.throttle)
        return Telemetry(
            utilisation=_over([v.utilisation for v in values], fmean),
            memory_bytes=_over([v.memory_bytes for v in values], max),
            watts=watts,
            joules=watts and watts * (end - start),
            celsius=_over([v.celsius for v in values], max),
            throttle=tuple(r for r in reasons if 2 * sum(r in v.throttle for v in values) > len(values)),
            pcie_generation=_over([v.pcie_generation for v in values], max),
            pcie_width=_over([v.pcie_width for v in values], max),
        )

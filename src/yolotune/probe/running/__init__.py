"""Watches a training that is already running. It only reads what the system reports, and never stops a process."""

import contextlib
import os
import sys
import time
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from statistics import median

import psutil

from yolotune.domain.errors import YolotuneError
from yolotune.domain.explanation import Activity, Observation
from yolotune.domain.machine import Gpu
from yolotune.probe import nvml, processes
from yolotune.probe.cgroup import Cgroups
from yolotune.probe.gpu import probe_gpus
from yolotune.probe.memory import available_now, probe_memory, proportional_bytes
from yolotune.probe.running import process_tree, stacks
from yolotune.probe.telemetry import Sampler

_READS_EVERY, _STATES_EVERY = 0.004, 0.05  # seconds
_SEVERAL_FILES = 5  # read calls; one file takes up to three
_MEMORY_READINGS = 10
_BETWEEN_BATCHES = 3  # a gap between reads that is this many times the median gap contains a training step
_FEWEST_READS = 8


class _ProcessSampler:
    def __init__(self, process: psutil.Process) -> None:
        self.process = process
        self._first = self._last = self._cpu()
        self._states: list[str] = []

    def _cpu(self) -> tuple[float, float]:
        return time.monotonic(), sum(self.process.cpu_times()[:2])

    def look(self) -> None:
        with contextlib.suppress(psutil.Error), self.process.oneshot():  # workers end when mosaic closes
            self._states.append(self.process.status())
            self._last = self._cpu()

    def activity(self) -> Activity:
        """Return how busy the process has been.

        Linux gives the main thread's state, where "running" includes waiting for a core. Other threads show only as CPU
        time.
        """
        cores = (self._last[1] - self._first[1]) / max(_STATES_EVERY, self._last[0] - self._first[0])
        if sys.platform != "linux" or not self._states:
            return Activity(cores, min(1.0, cores), None)
        running, in_io = (self._states.count(s) / len(self._states) for s in ("running", "disk-sleep"))
        return Activity(cores, max(running, min(1.0, cores)), in_io)


def _read_calls(process: psutil.Process) -> int | None:
    """Return how many reads the process has made, including from the page cache. macOS does not count them."""
    with contextlib.suppress(psutil.Error, AttributeError, ValueError):
        return int(process.io_counters().read_count)
    return None


def reading_share(reads: Sequence[tuple[float, int]], seconds: float) -> float:
    """Estimate the share of the time spent loading images. `reads` has the time and the count of each poll's reads.

    A loader reads a file for each image, and a training step reads none. So reads come close together during loading.
    """
    # Where one poll sees several files, an image loads in less than a poll, and the rest of the gap is the step.
    gaps = [
        later - earlier if calls < _SEVERAL_FILES else min(later - earlier, 2 * _READS_EVERY)
        for (earlier, calls), (later, _) in pairwise(reads)
    ]
    if len(gaps) < _FEWEST_READS:
        return 0.0
    usual = median(gaps)
    return sum(gap if gap <= _BETWEEN_BATCHES * usual else usual for gap in gaps) / seconds


def _gpus_of(trainers: Sequence[psutil.Process]) -> tuple[list[Gpu], bool]:
    """Return the trainers' GPUs, and whether other processes compute on them.

    In a container this is a guess, because NVML reports the host's PIDs.
    """
    cards = probe_gpus(probe_memory(Cgroups(), os.environ), {}, Path("/"), everything=True).gpus
    ours, users = {trainer.pid for trainer in trainers}, {}
    for card in cards:
        handle = nvml.query("nvmlDeviceGetHandleByUUID", card.uuid)
        users[card] = {each.pid for each in nvml.query("nvmlDeviceGetComputeRunningProcesses", handle) or ()}
    found = [card for card in cards if users[card] & ours]
    in_use = [card for card in cards if users[card]] or list(cards)
    if not found and process_tree.has_opened_cuda(trainers[0]) and len(in_use) <= len(trainers):
        found = in_use
    return found, any((card.other_processes or 0) > len(trainers) for card in found)


def observe(pid: int, seconds: float) -> Observation:
    trainers, workers = process_tree.of(pid)
    first, followers = trainers[0], {}
    for process in (*trainers, *workers):
        with contextlib.suppress(psutil.Error):
            followers[process] = _ProcessSampler(process)
    reads: list[tuple[float, int]] = []
    held: list[int] = []
    with nvml.session(), stacks.sampled(first.pid, seconds) as phases:
        gpus, shared = _gpus_of(trainers)
        sampler, began, start, looked = Sampler(gpus), time.time(), time.monotonic(), 0.0
        read = None if workers else _read_calls(first)
        while (now := time.monotonic()) < start + seconds:
            if read is not None and (so_far := _read_calls(first) or read) > read:
                reads.append((now, so_far - read))
                read = so_far
            if now - looked >= _STATES_EVERY:
                looked = now
                if not processes.is_alive(first):
                    raise YolotuneError(f"Process {first.pid} ended while it was watched.", "Explain its run's folder.")
                for follower in followers.values():
                    follower.look()
                sampler.sample()
            if now - start >= len(held) * seconds / _MEMORY_READINGS:
                held.append(proportional_bytes(followers))
            time.sleep(_STATES_EVERY if read is None else _READS_EVERY)
        telemetry = sampler.during(began, time.time())
    return Observation(
        pid=first.pid,
        seconds=seconds,
        trainers=tuple(followers[process].activity() for process in trainers if process in followers),
        workers=tuple(followers[process].activity() for process in workers if process in followers),
        reading_share=None if read is None else reading_share(reads, seconds),
        phases=phases,
        on_a_gpu=bool(gpus) or process_tree.has_opened_cuda(first),
        gpu_percent=telemetry.utilisation if telemetry else None,
        gpu_is_shared=shared,
        memory_bytes=(*held, proportional_bytes(followers)),
        available_bytes=available_now(Cgroups()),
    )

"""Remembers finished trials, so that an interrupted sweep resumes where it stopped."""

import contextlib
import dataclasses
import json
import time
from pathlib import Path

from yolotune import storage
from yolotune.domain import SCHEMA, VERSION
from yolotune.domain.errors import InputError
from yolotune.domain.job import Context
from yolotune.domain.trial import Measure, Request, Trial

# A machine drifts, and pairs that were timed days apart prove nothing.
MAX_AGE_SECONDS = 24 * 3600


def journal_key(context: Context) -> str:
    """Changes with anything that would change a measurement, but not with what merely fluctuates."""
    machine, cpu, software, job = context.machine, context.machine.cpu, context.software, context.job
    model = Path(job.model)
    return storage.digest(
        (cpu.name, cpu.usable, cpu.logical, cpu.quota, machine.memory.total_bytes, machine.shm.total_bytes),
        (machine.open_files, machine.driver, [(gpu.name, gpu.total_bytes) for gpu in machine.gpus]),
        (VERSION, software.python, software.torch, software.ultralytics),
        (job, context.parameters, model.stat().st_mtime_ns if model.is_file() else None),
        (context.data.fingerprint, context.data.images, context.data.npy_files > 0),
    )


class Journal:
    """One JSON record for each line. Failures are recorded but always tried again: their cause may have been fixed."""

    def __init__(self, path: Path, measure: Measure, fresh: bool = False) -> None:
        self._path, self._measure = path, measure
        self._known: dict[str, Trial] = {}
        with contextlib.suppress(OSError):
            if fresh:
                path.unlink()
            for line in path.read_bytes().splitlines():
                with contextlib.suppress(ValueError, KeyError, TypeError, InputError):  # torn by a kill or a full disk
                    record = json.loads(line)
                    trial = storage.load(Trial, record["trial"])
                    if record["schema"] == SCHEMA and trial.ok and time.time() - record["time"] < MAX_AGE_SECONDS:
                        self._known[record["key"]] = trial

    def measure(self, request: Request) -> Trial:
        key = storage.digest(dataclasses.replace(request, limit_seconds=0))
        if key in self._known:
            return dataclasses.replace(self._known[key], reused=True)
        trial = self._measure(request)
        record = {"schema": SCHEMA, "time": time.time(), "key": key, "trial": storage.plain(trial)}
        with contextlib.suppress(OSError):  # a sweep is still worth having where the cache is read-only
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("a", encoding="utf-8") as file:
                file.write("\n" + json.dumps(record))  # starting a line, not ending one, steps past a torn one
        return trial

"""Runs Ultralytics in a child process to download or convert a job's weights and dataset."""

import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from yolotune.dataset import archives
from yolotune.dataset.layout import NotDownloaded, resolve
from yolotune.domain.errors import YolotuneError
from yolotune.domain.job import Job
from yolotune.inputs import paths
from yolotune.store.scratch import scratch_folder
from yolotune.tuning.measure.children import sealed_environment

_Read = TypeVar("_Read")


def _fetch(*words: str) -> bool:
    with scratch_folder() as scratch:
        command = [sys.executable, "-m", "yolotune.training.download", *words]
        return not subprocess.run(command, env=sealed_environment(scratch), stdout=2).returncode


def weights(job: Job) -> None:
    """Try to download the job's missing weights. Failure is no error: trials then use the untrained architecture."""
    for name in paths.missing_weights(job).values():
        _fetch("weights", name)


def dataset(job: Job, download: bool) -> None:
    """Download a missing dataset if `download` is set. An NDJSON dataset with local images is converted either way."""
    data = str(job.data)
    local = archives.is_ndjson(data) and not archives.needs_the_network(Path(data).expanduser())
    if job.script or not (download or local):
        return
    try:
        resolve(data, job.task, job.arg("split"))
    except NotDownloaded:
        kind = "classes" if job.task == "classify" else "dataset"
        if archives.is_ndjson(data):
            kind, data = "local-ndjson" if local else "ndjson", str(Path(data).expanduser())
        if not _fetch(kind, data):
            fix = "Correct what it reports above." if local else "Check the network, or fetch it yourself."
            raise YolotuneError(f"Ultralytics could not {'convert' if local else 'download'} {data}.", fix) from None


def read_with_dataset(job: Job, read: Callable[[], _Read]) -> _Read:
    """Call `read`, and again after a download if the dataset is missing: a real run would download it anyway."""
    try:
        return read()
    except NotDownloaded:
        dataset(job, download=True)
        return read()

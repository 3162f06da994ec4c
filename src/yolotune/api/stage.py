"""`yolotune stage`: writes a copy of a dataset, resized to what a job can use."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from yolotune.api.start import downloads
from yolotune.api.start.script import job_and_size
from yolotune.dataset.layout import of_job, resolve
from yolotune.dataset.staging import stage as staging
from yolotune.dataset.view import write_for_a_script
from yolotune.domain.job import Job, trained_size
from yolotune.probe import probe_machine
from yolotune.report.staging import staging_progress


def stage(
    data: str,
    out: Path,
    model: str | None,
    imgsz: int,
    lossless: bool,
    script: str | None = None,
    flags: Sequence[str] = (),
) -> tuple[Job, staging.Staged]:
    named = {"model": model} | ({} if script else {"imgsz": imgsz})
    job = dataclasses.replace(job_and_size(data, {}, named, script, flags)[0], imgsz=trained_size(imgsz))
    downloads.dataset(job, download=False)
    layout = of_job(job) if script else resolve(data, job.task)
    with staging_progress() as progress:
        staged = staging.stage(layout, job, out, probe_machine().cpu.usable, lossless, progress)
    return job, dataclasses.replace(staged, data=write_for_a_script(layout, Path(staged.data))) if script else staged

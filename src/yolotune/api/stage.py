"""`yolotune stage`: writes a copy of a dataset, resized to what a job can use."""

from pathlib import Path

from yolotune.api.start import downloads
from yolotune.api.start.prepare import job_arguments
from yolotune.dataset.layout import resolve
from yolotune.dataset.staging import stage as staging
from yolotune.domain.job import Job
from yolotune.inputs.arguments import build_job
from yolotune.probe import probe_machine
from yolotune.report.staging import staging_progress


def stage(data: str, out: Path, model: str | None, imgsz: int, lossless: bool) -> tuple[Job, staging.Staged]:
    job = build_job(data, job_arguments({}, model=model, imgsz=imgsz))
    downloads.dataset(job, download=False)
    with staging_progress() as progress:
        return job, staging.stage(resolve(data, job.task), job, out, probe_machine().cpu.usable, lossless, progress)

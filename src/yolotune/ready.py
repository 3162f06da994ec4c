"""Gets a job ready to be timed: its machine, model, sample and child processes."""

import contextlib
import dataclasses
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from yolotune import storage
from yolotune.advice import notes
from yolotune.dataset.layout import NotDownloaded, resolve
from yolotune.dataset.staging import readers
from yolotune.domain.errors import YolotuneError
from yolotune.domain.job import Context, Job
from yolotune.domain.machine import Machine
from yolotune.domain.options import Options
from yolotune.domain.placement import choose_device
from yolotune.domain.protocol import Survey
from yolotune.inputs import models, paths
from yolotune.measure.children import Children, sealed_environment
from yolotune.measure.journal import journal_key
from yolotune.measure.scratch import device_locks, scratch_folder
from yolotune.measure.supervisor import Supervisor, child_task
from yolotune.prepare import prepare
from yolotune.probe import probe_machine
from yolotune.probe.gpu import in_cuda_order, probe_gpus
from yolotune.report.progress import Progress


@dataclass(frozen=True)
class ReadyJob:
    """A job, ready to be timed."""

    context: Context
    survey: Survey
    supervisor: Supervisor
    home: Path
    """Where this job's journal and logs are kept."""
    notes: tuple[str, ...]
    waited: float
    """Seconds spent on downloads and on other sweeps, which the budget does not pay for."""


def _weights(job: Job) -> dict[str, str]:
    named = job.args | {"model": job.model}
    return {key: named[key] for key in paths.WEIGHTS if isinstance(named.get(key), str) and named[key]}


def _missing_weights(job: Job) -> dict[str, str]:
    published = {key: name for key, name in _weights(job).items() if name.lower().endswith(".pt")}
    return {key: name for key, name in published.items() if models.on_this_machine(name).endswith(".yaml")}


def _download(job: Job, scratch: Path) -> None:
    wanted = [("weights", name) for name in _missing_weights(job).values()]
    try:
        resolve(str(job.data), job.task, job.arg("split"))
    except NotDownloaded:
        wanted.append(("classes" if job.task == "classify" else "dataset", str(job.data)))
    for kind, name in wanted:
        command = [sys.executable, "-m", "yolotune.training.fetch", kind, name]
        failed = subprocess.run(command, env=sealed_environment(scratch), stdout=2).returncode
        if failed and kind != "weights":
            raise YolotuneError(f"Ultralytics could not download {name}.", "Check the network, or fetch it yourself.")


def _as_torch_sees_it(machine: Machine, survey: Survey) -> Machine:
    if machine.gpus and not survey.gpus:
        return dataclasses.replace(machine, gpus=(), gpu_source="NVML lists a GPU, but torch cannot use it")
    known = probe_gpus(machine.memory, os.environ, Path("/"), everything=True).gpus
    named = all(gpu.uuid for gpu in survey.gpus)
    return dataclasses.replace(
        machine, gpus=in_cuda_order(survey.gpus, known if named else machine.gpus, machine.memory)
    )


def _lock_names(context: Context) -> list[str]:
    gpus = context.gpus(choose_device(context.machine, context.job.device))
    return [f"gpu-{storage.digest(gpu.uuid or gpu.index)}" for gpu in gpus] or [
        f"cpu-{storage.digest(context.machine.cpu.affinity)}"
    ]


@contextlib.contextmanager
def ready_to_time(
    job: Job, options: Options, progress: Progress, download: bool = False, stage_dir: str | Path | None = None
) -> Iterator[ReadyJob]:
    with contextlib.ExitStack() as held:
        scratch = held.enter_context(scratch_folder())
        children = held.enter_context(contextlib.closing(Children(scratch)))  # torch loads meanwhile
        start = time.monotonic()
        if download:
            _download(job, scratch)
        waited, machine = time.monotonic() - start, probe_machine()
        weights = {key: models.on_this_machine(name) for key, name in _weights(job).items()}

        def surveyed() -> Survey:
            return storage.load(Survey, child_task(children, machine, "survey", {"job": job, "weights": weights}))

        # Only its weights tell the task of a user's own model, and the task decides how the dataset is read.
        survey = surveyed() if os.path.isabs(job.model) else None
        job = dataclasses.replace(job, task=survey.task) if survey else job
        context, sample = prepare(job, machine, stage_dir=stage_dir)
        assert sample
        held.enter_context(readers.reading(sample.layout.places))
        survey = survey or surveyed()
        context = dataclasses.replace(
            context,
            machine=_as_torch_sees_it(machine, survey),
            job=dataclasses.replace(context.job, imgsz=-(-job.imgsz // survey.stride) * survey.stride),
            parameters=survey.parameters,
            software=dataclasses.replace(
                context.software, cuda_available=bool(survey.gpus), import_seconds=survey.import_seconds
            ),
        )
        untrained = {name: weights[key] for key, name in _missing_weights(job).items()}
        remarks = [*sample.layout.notes, *notes.on_setup(context, survey, machine, untrained)]
        start = time.monotonic()
        with device_locks(_lock_names(context), progress.say):
            waited += time.monotonic() - start
            if time.monotonic() - start > 1:  # the sweep before ours has given its memory back
                context = dataclasses.replace(context, machine=_as_torch_sees_it(probe_machine(), survey))
            own_architecture = os.path.isabs(job.model) and models.architecture(job.model)
            loaded = [*weights.values(), str(own_architecture or ""), survey.trainer_file or ""]
            home = storage.cache_dir() / "sweeps" / journal_key(context, loaded)
            supervisor = Supervisor(
                context, sample, survey.model, options, children, scratch, home, progress.tick, survey.other_weights
            )
            yield ReadyJob(context, survey, supervisor, home, tuple(remarks), waited)

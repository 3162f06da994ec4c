"""Wires the parts together into a sweep. This is also the Python API."""

import contextlib
import dataclasses
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from yolotune import storage
from yolotune.advice import doctor, notes
from yolotune.dataset.layout import NotDownloaded, resolve
from yolotune.dataset.staging import readers
from yolotune.domain.errors import InputError, YolotuneError
from yolotune.domain.job import Context, Job
from yolotune.domain.machine import Machine
from yolotune.domain.options import Options
from yolotune.domain.placement import choose_device
from yolotune.domain.protocol import Survey
from yolotune.domain.result import Result
from yolotune.domain.trial import Measure, Request, Trial
from yolotune.domain.units import parse_duration
from yolotune.inputs import models, paths, presets
from yolotune.inputs.arguments import build_job
from yolotune.measure.children import Children, sealed_environment
from yolotune.measure.journal import Journal, journal_key
from yolotune.measure.scratch import device_locks, scratch_folder
from yolotune.measure.supervisor import Supervisor, errand
from yolotune.prepare import job_arguments, prepare, staging_home
from yolotune.probe import probe_machine
from yolotune.probe.cpu import busy_cores
from yolotune.probe.gpu import in_cuda_order, probe_gpus
from yolotune.report import files
from yolotune.report.progress import Progress
from yolotune.search.run import Search
from yolotune.search.space import usable_candidates

Candidates = str | int | Sequence[str | int] | None


class SweepFailed(YolotuneError):
    """Nothing stable was found. `result` holds the trials."""

    def __init__(self, cause: str, fix: str, result: Result) -> None:
        super().__init__(cause, fix)
        self.result = result


class SweepInterrupted(KeyboardInterrupt):
    """`result` holds what was known when the sweep was stopped."""

    def __init__(self, result: Result) -> None:
        self.result = result


@dataclass(frozen=True)
class Rig:
    """A job, ready to be measured."""

    context: Context
    survey: Survey
    measure: Measure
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
def open_rig(
    job: Job, options: Options, progress: Progress, download: bool = False, stage_dir: str | Path | None = None
) -> Iterator[Rig]:
    with contextlib.ExitStack() as held:
        scratch = held.enter_context(scratch_folder())
        children = held.enter_context(contextlib.closing(Children(scratch)))  # torch loads meanwhile
        start = time.monotonic()
        if download:
            _download(job, scratch)
        waited, machine = time.monotonic() - start, probe_machine()
        weights = {key: models.on_this_machine(name) for key, name in _weights(job).items()}

        def surveyed() -> Survey:
            return storage.load(Survey, errand(children, machine, "survey", {"job": job, "weights": weights}))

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
            software=dataclasses.replace(context.software, cuda_available=bool(survey.gpus)),
        )
        untrained = {name: weights[key] for key, name in _missing_weights(job).items()}
        remarks = [*sample.layout.notes, *notes.on_setup(context, survey, machine, untrained)]
        start = time.monotonic()
        with device_locks(_lock_names(context), progress.say):
            waited += time.monotonic() - start
            if time.monotonic() - start > 1:  # the sweep before ours has given its memory back
                context = dataclasses.replace(context, machine=_as_torch_sees_it(probe_machine(), survey))
            remarks += notes.on_load(busy_cores(machine.cpu), machine.cpu)
            own_architecture = os.path.isabs(job.model) and models.architecture(job.model)
            loaded = [*weights.values(), str(own_architecture or ""), survey.trainer_file or ""]
            home = storage.cache_dir() / "sweeps" / journal_key(context, loaded)
            supervisor = Supervisor(
                context, sample, survey.model, options, children, scratch, home, progress.tick, survey.other_weights
            )
            yield Rig(context, survey, supervisor.measure, home, tuple(remarks), waited)


def _run(
    job: Job,
    options: Options,
    progress: Progress,
    fresh: bool,
    download: bool,
    stage_dir: str | Path | None,
    started: float,
) -> tuple[Result, YolotuneError | None]:
    with open_rig(job, options, progress, download, stage_dir) as rig:
        context, started = rig.context, started + rig.waited
        options, dropped = usable_candidates(context, options)
        progress.begin(context, started + options.budget)
        remarks = [*rig.notes, *dropped]
        for remark in remarks:
            progress.say(remark)
        journal = Journal(rig.home / "journal.jsonl", rig.measure, fresh)

        def measure(request: Request) -> Trial:
            progress.running(request)
            progress.finished(trial := journal.measure(request))
            return trial

        outcome = Search(
            context, options, measure, time.monotonic() - started, rig.survey.unsupported, progress.say
        ).run()
    result = Result(
        **vars(context),
        trials=outcome.trials,
        baseline=outcome.baseline,
        config=outcome.config,
        plan=outcome.plan,
        headroom=options.headroom,
        budget_seconds=options.budget,
        elapsed_seconds=time.monotonic() - started,
        simulated=rig.survey.simulated,
        interrupted=outcome.interrupted,
        created=datetime.now().astimezone().isoformat(timespec="seconds"),
    )
    findings = doctor.examine(context, outcome.trials)
    remarks += notes.on_result(result, confirming=options.max_pairs >= 3)
    return dataclasses.replace(result, findings=findings, notes=tuple(remarks)), outcome.error


def sweep(
    data: str | Path | None = None,
    *,
    model: str | Path | None = None,
    imgsz: int | None = None,
    epochs: int | None = None,
    device: str | int | Sequence[int] | None = None,
    args: dict[str, Any] | None = None,
    workers: Candidates = None,
    batch: Candidates = None,
    cache: Candidates = None,
    amp: Candidates = None,
    ranks: Candidates = None,
    preset: str | Path = "default",
    budget: str | float | None = None,
    headroom: float | None = None,
    stock_only: bool = False,
    large_batch: bool = False,
    nondeterministic: bool = False,
    trainer: str | None = None,
    fresh: bool = False,
    download: bool = False,
    stage_dir: str | Path | None = None,
    out: str | Path | None = None,
    force: bool = False,
    progress: Progress | None = None,
) -> Result:
    """Find the fastest stable settings for a job. The arguments are those of `yolotune sweep`.

    `args` holds any other Ultralytics arguments. Files are written only when `out` is given. Raises `InputError` for
    bad input, `SweepFailed` when nothing is stable, and `SweepInterrupted` on Ctrl-C.
    """
    started = time.monotonic()
    options = presets.load_preset(preset)
    lists = {"workers": workers, "batch": batch, "cache": cache, "amp": amp, "ranks": ranks}
    options = dataclasses.replace(
        options,
        budget=options.budget if budget is None else parse_duration(str(budget), "--budget"),
        headroom=options.headroom if headroom is None else headroom,
        stock_only=stock_only or options.stock_only,
        large_batch=large_batch or options.large_batch,
        nondeterministic=nondeterministic or options.nondeterministic,
        candidates=options.candidates | {k: presets.parse_candidates(k, v) for k, v in lists.items() if v is not None},
    )
    progress = progress or Progress()
    typed = job_arguments(args or {}, model=model, imgsz=imgsz, epochs=epochs, device=device)
    job = build_job(data, typed, trainer, progress.say)
    if job.data is None:
        raise InputError("No dataset was given.", "Name a data.yaml, or try `yolotune sweep --demo`.")
    options, outputs = presets.checked(options, "--"), files.Outputs.beside(Path(out)) if out else None
    if outputs:
        outputs.check(force)
    result, error = _run(job, options, progress, fresh, download, stage_dir, started)
    if result.interrupted:
        raise SweepInterrupted(result)
    if outputs:
        outputs.write(result, str(staging_home(stage_dir)) if stage_dir else None)
    if error:
        raise SweepFailed(error.cause, error.fix, result)
    return result

"""Prepares a job for trials: probes the machine, inspects the model, samples the dataset and starts child processes."""

import contextlib
import dataclasses
import json
import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import date
from pathlib import Path

from yolotune.advice import notes
from yolotune.advice.recommend import timing_of
from yolotune.advice.swept import config_to_keep
from yolotune.api.start import downloads, script
from yolotune.api.start.prepare import is_model_object, prepare
from yolotune.dataset import archives
from yolotune.dataset.layout import resolve
from yolotune.domain import records
from yolotune.domain.job import Context, Job, PackedUserCode
from yolotune.domain.machine import Machine
from yolotune.domain.options import Options
from yolotune.domain.placement import choose_device
from yolotune.domain.protocol import FENCED, USER_CODE_FILE, Survey
from yolotune.domain.result import Result
from yolotune.domain.trial import Trial
from yolotune.inputs import models, paths, upstream
from yolotune.knobs.costs.priors import with_estimated_load_times
from yolotune.probe import probe_machine
from yolotune.probe.gpu import in_cuda_order, probe_gpus
from yolotune.report.progress import Progress
from yolotune.store import folders, history, locks, staged_copies
from yolotune.store.journal import journal_key
from yolotune.store.scratch import device_locks
from yolotune.tuning.measure.children import Children, trial_pool
from yolotune.tuning.measure.supervisor import Supervisor, child_task


@dataclass(frozen=True)
class TrialSetup:
    """Everything that is needed to run a job's trials."""

    context: Context
    survey: Survey
    supervisor: Supervisor
    home: Path
    """The folder for this job's journal and logs."""
    notes: tuple[str, ...]
    waited: float
    """Seconds spent downloading and waiting for other sweeps. They do not count against the budget."""


def pack_user_code(model: object, trainer: str | type | None, job: Job) -> PackedUserCode | None:
    """Pack the user's model object and trainer class for the child processes. Return None if names are enough."""
    if not (is_model_object(model) or isinstance(trainer, type) or str(trainer).startswith("__main__:")):
        return None
    # Only a program that has imported Ultralytics can pass objects, so torch is already loaded.
    from yolotune.training.usercode import carry

    own_trainer = trainer if isinstance(trainer, type) else carry.trainer_class(trainer)
    return carry.pack(
        model if is_model_object(model) else carry.model_for(models.loadable_offline(job.model), None), own_trainer
    )


def _as_torch_sees_it(machine: Machine, survey: Survey) -> Machine:
    if machine.gpus and not survey.gpus:
        return dataclasses.replace(machine, gpus=(), gpu_source="NVML lists a GPU, but torch cannot use it")
    known = probe_gpus(machine.memory, os.environ, Path("/"), everything=True).gpus
    named = all(gpu.uuid for gpu in survey.gpus)
    return dataclasses.replace(
        machine, gpus=in_cuda_order(survey.gpus, known if named else machine.gpus, machine.memory)
    )


def _as_surveyed(job: Job, survey: Survey) -> Job:
    """Return the job with the survey's task, and with whether the user's code reads the dataset in its own way."""
    # Extra keys in data.yaml, which only the user's code reads, may name files of any kind.
    own = survey.own_dataset or (
        survey.own_code and bool(resolve(str(job.data), survey.task, job.arg("split")).own_keys)
    )
    return dataclasses.replace(job, task=survey.task, own_dataset=own)


def _files_of_a_script(job: Job) -> list[str]:
    """Return the files whose change makes earlier trials of a script worthless."""
    if not job.script:
        return []
    patterns = "*.py", "*/*.py", "*/*/*.py", "models/**/*.yaml", "cfg/**/*.yaml", "data/**/hyp*.yaml"
    return [*job.script.flags, *(str(file) for pattern in patterns for file in Path(job.script.checkout).glob(pattern))]


def _lock_names(context: Context) -> list[str]:
    gpus = context.gpus(choose_device(context.machine, context.job.device))
    return [f"gpu-{records.digest(gpu.uuid or gpu.index)}" for gpu in gpus] or [
        f"cpu-{records.digest(context.machine.cpu.affinity)}"
    ]


def remember_timing(setup: TrialSetup, trials: Sequence[Trial], result: Result | None = None) -> None:
    """Save the measured speed for `recommend` to use later, unless the job is simulated or has user code."""
    # `recommend` knows a model only by its name, so the parameter count is estimated as it would be there.
    context = dataclasses.replace(setup.context, parameters=models.estimate_parameters(setup.context.job.model))
    usual = not (setup.survey.simulated or setup.survey.own_code or context.job.script)
    if usual and (timing := timing_of(with_estimated_load_times(context), trials, date.today().isoformat())):
        config = config_to_keep(result, history.job_key(context)) if result else None
        history.TIMINGS.add(context, dataclasses.replace(timing, config=config))


@contextlib.contextmanager
def set_up_trials(
    job: Job,
    options: Options,
    progress: Progress,
    download: bool = False,
    stage_dir: str | Path | None = None,
    carried: PackedUserCode | None = None,
    shared: tuple[Path, Children] | None = None,
) -> Iterator[TrialSetup]:
    with contextlib.ExitStack() as held:
        scratch, children = shared or held.enter_context(trial_pool(fresh=bool(job.script)))
        if carried:
            (scratch / USER_CODE_FILE).write_bytes(carried.content)
        if needs_survey := carried or job.trainer or upstream.unrecorded_files() or not models.is_plain(job.model):
            (scratch / FENCED).write_text("[]")
        held.enter_context(archives.kept_unpacked(str(job.data)))
        start = time.monotonic()
        if download:
            downloads.weights(job)
        downloads.dataset(job, download)
        waited, machine = time.monotonic() - start, probe_machine()
        weights = {key: models.loadable_offline(name) for key, name in paths.weights_of(job).items()}

        def surveyed() -> Survey:
            return records.load(Survey, child_task(children, machine, "survey", {"job": job, "weights": weights}))

        # The model's task and the user's code decide how the dataset is read.
        survey = (
            script.surveyed(job, machine, scratch, children) if job.script else surveyed() if needs_survey else None
        )
        job = (survey.job or _as_surveyed(job, survey)) if survey else job
        context, sample = prepare(job, machine, stage_dir=stage_dir)
        assert sample
        (scratch / FENCED).unlink(missing_ok=True)
        if carried or job.own_dataset or job.script or (survey and survey.own_code):
            (scratch / FENCED).write_text(
                json.dumps([str(place) for place in (sample.layout.root, *sample.layout.places)])
            )
        held.enter_context(staged_copies.reading(sample.layout.places))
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
        untrained = {
            name: weights[key] for key, name in paths.missing_weights(job).items() if not carried or key != "model"
        }
        remarks = [*sample.layout.notes, *survey.notes, *notes.on_setup(context, survey, machine, untrained)]
        start = time.monotonic()
        with device_locks(_lock_names(context), progress.say):
            waited += time.monotonic() - start
            if time.monotonic() - start > 1:  # we waited for another sweep, which has now freed its memory
                context = dataclasses.replace(context, machine=_as_torch_sees_it(probe_machine(), survey))
            own_architecture = os.path.isabs(job.model) and not job.script and models.architecture(job.model)
            loaded = [
                *weights.values(),
                str(own_architecture or ""),
                survey.trainer_file or "",
                *_files_of_a_script(job),
            ]
            home = folders.place("sweeps", journal_key(context, loaded, carried.digest if carried else ""))
            with contextlib.suppress(OSError):  # the sweep still runs if the cache is read-only
                held.enter_context(locks.using(home, create=True))
            views = Path(held.enter_context(tempfile.TemporaryDirectory(dir=scratch, ignore_cleanup_errors=True)))
            supervisor = Supervisor(
                context, sample, survey.model, options, children, views, home, progress.tick, survey.other_weights
            )
            with contextlib.closing(supervisor):
                yield TrialSetup(context, survey, supervisor, home, tuple(remarks), waited)

"""`yolotune recommend`: estimates good settings without training and without importing torch."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from yolotune.advice.recommend import recommendation, starting_settings
from yolotune.api.start.prepare import job_arguments, prepare
from yolotune.domain.errors import InputError
from yolotune.domain.machine import Cpu, Gpu, Machine, Memory, Shm
from yolotune.domain.result import Recommendation
from yolotune.domain.units import GIB, parse_size
from yolotune.inputs.arguments import build_job
from yolotune.knobs.costs import cards
from yolotune.knobs.costs.priors import with_estimated_load_times
from yolotune.probe import probe_machine
from yolotune.store import history, plans, writing

_DESCRIBED = "as described"


def _described_gpu(name: str | None, memory: str | None) -> Gpu:
    card = cards.named(name)
    if name is not None and not card:
        known = ", ".join(each.name for each in cards.CARDS)
        raise InputError(f"The GPU {name!r} is not known.", f"Give --gpu-memory in its place, or one of: {known}.")
    count = parse_size(memory, "--gpu-memory") if memory else 0
    if card and not memory:
        count = (cards.stated_gib(str(name)) or card.gib) * GIB
    return Gpu(0, None, card.name if card else None, count, count, card.capability if card else None)


def described_machine(
    cpus: int | None, ram: str | None, shm: str | None, gpus: int | None, gpu_memory: str | None, gpu: str | None = None
) -> Machine:
    """Return this machine's description, with the given parts replaced."""
    machine = probe_machine()
    if (cpus is not None and cpus < 1) or (gpus is not None and not 0 <= gpus <= 64):
        raise InputError("--cpus or --gpus is out of range.", "Give at least 1 CPU, and 0 to 64 GPUs.")
    if cpus:
        machine = dataclasses.replace(machine, cpu=Cpu(cpus, cpus, _DESCRIBED))
    if ram:
        count = parse_size(ram, "--ram")
        half = Shm(count // 2, count // 2, "half of RAM, Linux's default")
        machine = dataclasses.replace(machine, memory=Memory(count, count, count, _DESCRIBED), shm=half)
    if shm:
        count = parse_size(shm, "--shm")
        machine = dataclasses.replace(machine, shm=Shm(count, count, _DESCRIBED))
    if gpus is not None or gpu_memory or gpu is not None:
        if gpus and not (gpu_memory or gpu):
            raise InputError("--gpus does not say which they are.", "Add --gpu, such as A100, or --gpu-memory 24G.")
        one = _described_gpu(gpu, gpu_memory)
        described = tuple(dataclasses.replace(one, index=index) for index in range(1 if gpus is None else gpus))
        machine = dataclasses.replace(machine, gpus=described, gpu_source=_DESCRIBED, system="Linux")
    return machine


def recommend(
    data: str | Path | None = None,
    *,
    model: Any = None,
    imgsz: int | None = None,
    epochs: int | None = None,
    device: str | int | Sequence[int] | None = None,
    args: dict[str, Any] | None = None,
    cpus: int | None = None,
    ram: str | None = None,
    shm: str | None = None,
    gpus: int | None = None,
    gpu_memory: str | None = None,
    out: str | Path | None = None,
    force: bool = False,
    gpu: str | None = None,
) -> Recommendation:
    """Estimate workers, batch, cache and AMP without training. The arguments are those of `yolotune recommend`."""
    job = build_job(data, job_arguments(args or {}, model=model, imgsz=imgsz, epochs=epochs, device=device))
    if gpus and gpus > 1 and job.device is None:
        job = dataclasses.replace(job, device=",".join(map(str, range(gpus))))
    if out:
        writing.check_writable(Path(out), force, (".yaml", ".yml"))
    machine = described_machine(cpus, ram, shm, gpus, gpu_memory, gpu)
    context = with_estimated_load_times(prepare(job, machine, seconds=None)[0])
    advice = recommendation(context, history.nearest_timing(context, starting_settings(context).kind))
    if out:
        plans.write_recommendation(Path(out), advice)
    return advice

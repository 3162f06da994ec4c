"""Warns when the machine or the job differs from what a plan was measured on, or a copy was staged for."""

from yolotune.domain.job import Job, Sizing
from yolotune.domain.machine import Machine, Software
from yolotune.domain.result import Measured
from yolotune.domain.units import size


def copy_too_small(shrunk_to: Sizing | None, job: Job) -> str | None:
    if shrunk_to is None or shrunk_to.covers(job.sizing):
        return None
    return (
        f"The dataset is a copy staged at {shrunk_to.pixels} pixels on the {shrunk_to.side} side, and this job uses "
        f"{job.sizing.pixels} on the {job.sizing.side} side: it would train on enlarged, blurred images."
    )


def differences(measured: Measured, job: Job, machine: Machine, software: Software, resumed: bool = False) -> list[str]:
    pairs = {
        "the processor": (measured.cpu, machine.cpu.name),
        "usable cores": (measured.cpus, machine.cpu.usable),
        "GPUs": (", ".join(sorted(set(measured.gpus))) or None, ", ".join(sorted({str(g.name) for g in machine.gpus}))),
        "Ultralytics": (measured.ultralytics, software.ultralytics),
        "torch": (measured.torch, software.torch),
        "model": (None if resumed else measured.model, job.model),
        "imgsz": (measured.imgsz, job.imgsz),
        "data": (measured.data, job.data),
        "the trainer": (measured.trainer, job.trainer),
    }
    changed = [
        f"{name} was {then} and is {now or 'none'}" for name, (then, now) in pairs.items() if then and then != now
    ]
    basis = "estimated for" if measured.estimate else "measured"
    warnings = [f"This differs from what was {basis}: {'; '.join(changed)}. Sweep again to be sure."] if changed else []
    if missing := [key for key in measured.unsaved if key not in job.args]:
        warnings.append(
            f"The sweep had {', '.join(missing)} as Python objects, and this run does not. Pass them again."
        )
    for name, need, free in (
        ("RAM", measured.ram_bytes, machine.memory.available_bytes),
        ("shared memory", measured.shm_bytes, machine.shm.free_bytes),
    ):
        if need and free is not None and need > free:
            warnings.append(
                f"This run needs about {size(need)} of {name}, and {size(free)} is free. It may fail or hang."
            )
    return warnings

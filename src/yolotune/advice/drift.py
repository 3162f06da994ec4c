"""How the machine and the job differ from those that a plan was measured on."""

from yolotune.domain.job import Job
from yolotune.domain.machine import Machine, Software
from yolotune.domain.result import Measured
from yolotune.domain.units import size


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
    }
    changed = [
        f"{name} was {then} and is {now or 'none'}" for name, (then, now) in pairs.items() if then and then != now
    ]
    warnings = (
        [f"This differs from what was measured: {'; '.join(changed)}. Sweep again to be sure."] if changed else []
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

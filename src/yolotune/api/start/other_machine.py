"""Builds the description of the machine that the user will train on, where that is not this one."""

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path

from yolotune.api.start.prepare import prepare
from yolotune.domain import records
from yolotune.domain.errors import InputError
from yolotune.domain.job import Context, Job
from yolotune.domain.machine import Cpu, Gpu, Machine, Memory, Shm
from yolotune.domain.units import GIB, parse_size
from yolotune.inputs.yaml_file import read_bytes
from yolotune.knobs.costs import cards
from yolotune.knobs.costs.priors import with_estimated_load_times
from yolotune.probe import probe_machine
from yolotune.store.results import out_of_range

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


def _probed(file: Path) -> Machine:
    fix = (
        "Run `yolotune probe --json > machine.json` on that machine, and give that file. For a card's name, use --gpu."
    )
    try:
        data = json.loads(read_bytes(file))
    except (ValueError, RecursionError, InputError) as error:
        cause = error.cause if isinstance(error, InputError) else f"{file} is not valid JSON: {error}."
        raise InputError(cause, fix) from None
    if not (isinstance(data, dict) and {"cpu", "memory"} <= data.keys()):
        raise InputError(f"{file} does not describe a machine.", fix)
    records.check_schema(data, str(file))
    if place := next(out_of_range(machine := records.load(Machine, data, str(file)), ""), None):
        raise InputError(f"In {file}, {place} is out of range.", fix)
    idle = (dataclasses.replace(gpu, free_bytes=gpu.total_bytes, other_processes=None) for gpu in machine.gpus)
    return dataclasses.replace(machine, gpus=tuple(idle))  # what ran there at that moment may have ended


@dataclass(frozen=True)
class OtherMachine:
    """The options that describe another machine. What they leave out is taken from this one."""

    machine: str | Path | None = None
    """A file with the output of `yolotune probe --json`."""
    cpus: int | None = None
    ram: str | None = None
    shm: str | None = None
    gpus: int | None = None
    gpu: str | None = None
    gpu_memory: str | None = None
    data_there: str | Path | None = None

    @property
    def is_described(self) -> bool:
        return dataclasses.replace(self, data_there=None) != OtherMachine()

    @property
    def names_its_gpus(self) -> bool:
        return bool(self.machine or self.gpu or self.gpu_memory) or self.gpus is not None

    def notes(self, context: Context) -> tuple[str, ...]:
        """Say what the estimate assumes, where the description leaves it open."""
        notes, count = [], len(context.machine.gpus)
        borrowed = {"cores": (self.cpus, "--cpus"), "RAM": (self.ram, "--ram")}
        lacking = {name: option for name, (value, option) in borrowed.items() if not value}
        if self.is_described and lacking and not self.machine:
            options = " and ".join(lacking.values())
            notes.append(f"It assumes this machine's {' and '.join(lacking)}: give {options}, or --machine.")
        if self.machine and count > 1 and context.job.device is None:
            notes.append(f"The job gets one of the {count} GPUs; --gpus {count} gives it all.")
        return tuple(notes)

    def described(self) -> Machine:
        machine, cpus, gpus = (
            _probed(Path(self.machine).expanduser()) if self.machine else probe_machine(),
            self.cpus,
            self.gpus,
        )
        if (cpus is not None and cpus < 1) or (gpus is not None and not 0 <= gpus <= 64):
            raise InputError("--cpus or --gpus is out of range.", "Give at least 1 CPU, and 0 to 64 GPUs.")
        if cpus:
            machine = dataclasses.replace(machine, cpu=Cpu(cpus, cpus, _DESCRIBED))
        if self.ram:
            count = parse_size(self.ram, "--ram")
            half = Shm(count // 2, count // 2, "half of RAM, Linux's default")
            machine = dataclasses.replace(machine, memory=Memory(count, count, count, _DESCRIBED), shm=half)
        if self.shm:
            count = parse_size(self.shm, "--shm")
            machine = dataclasses.replace(machine, shm=Shm(count, count, _DESCRIBED))
        if self.gpu is None and not self.gpu_memory and (gpus or 0) <= len(machine.gpus) * bool(self.machine):
            return dataclasses.replace(machine, gpus=machine.gpus[:gpus])
        if self.gpu is None and not self.gpu_memory:
            raise InputError("--gpus does not say which they are.", "Add --gpu, such as A100, or --gpu-memory 24G.")
        one = _described_gpu(self.gpu, self.gpu_memory)
        described = tuple(dataclasses.replace(one, index=index) for index in range(1 if gpus is None else gpus))
        return dataclasses.replace(machine, gpus=described, gpu_source=_DESCRIBED, system="Linux")

    def context(self, job: Job) -> Context:
        """Return the job on that machine, for estimates. The dataset is described from this machine's copy."""
        machine = self.described()
        if self.gpus and self.gpus > 1 and job.device is None:
            job = dataclasses.replace(job, device=",".join(str(gpu.index) for gpu in machine.gpus))
        context = with_estimated_load_times(prepare(job, machine, seconds=None)[0])
        data = str(self.data_there) if self.data_there else context.job.data
        return dataclasses.replace(context, job=dataclasses.replace(context.job, data=data))

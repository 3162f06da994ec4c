"""Finds the GPUs that this process may use, numbered as CUDA numbers them."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from yolotune.domain.machine import Gpu, Memory
from yolotune.probe import nvml, sysfs


@dataclass(frozen=True)
class Found:
    gpus: tuple[Gpu, ...] = ()
    source: str = "no NVIDIA driver"
    driver: str | None = None
    cuda: tuple[int, int] | None = None


def _numa_node(handle: Any, root: Path) -> int | None:
    bus = getattr(nvml.query("nvmlDeviceGetPciInfo", handle), "busId", "")
    bus = bus.decode() if isinstance(bus, bytes) else bus
    return sysfs.number(sysfs.text(root / "sys/bus/pci/devices" / bus[-12:].lower() / "numa_node"))


def _compute_jobs(handle: Any) -> int | None:
    """Count the GPU's compute processes. Skip graphics processes: Windows lists every desktop program as both."""
    computing = nvml.query("nvmlDeviceGetComputeRunningProcesses", handle)
    drawing = {process.pid for process in nvml.query("nvmlDeviceGetGraphicsRunningProcesses", handle) or ()}
    return None if computing is None else sum(not drawing or process.pid not in drawing for process in computing)


def _describe(card: Any, part: Any, memory: Memory, root: Path) -> Gpu:
    """Describe `part`, which is the card itself or one of its MIG instances."""
    pool = nvml.query("nvmlDeviceGetMemoryInfo", part)
    name = nvml.query("nvmlDeviceGetName", part)
    unified = pool is None and any(word in (name or "") for word in ("GB10", "Orin", "Thor", "Tegra", "Xavier"))
    capability, link = (
        nvml.query("nvmlDeviceGetCudaComputeCapability", card),
        nvml.query("nvmlDeviceGetNvLinkState", card, 0),
    )
    return Gpu(
        index=0,
        uuid=nvml.query("nvmlDeviceGetUUID", part),
        name=name,
        total_bytes=memory.total_bytes if unified else getattr(pool, "total", None),
        free_bytes=memory.available_bytes if unified else getattr(pool, "free", None),
        capability=(capability[0], capability[1]) if capability else None,
        unified=unified,
        mig=part is not card,
        other_processes=_compute_jobs(part),
        utilisation=nvml.utilisation(part),
        numa_node=_numa_node(card, root),
        pcie_width=nvml.query("nvmlDeviceGetCurrPcieLinkWidth", card),
        pcie_max_width=nvml.query("nvmlDeviceGetMaxPcieLinkWidth", card),
        nvlink=None if link is None else bool(link),
        throttle=nvml.slowdowns(card),
    )


def _parts(card: Any, memory: Memory, root: Path) -> list[Gpu]:
    parts = [card]
    if (nvml.query("nvmlDeviceGetMigMode", card) or [0])[0]:
        slots = range(nvml.query("nvmlDeviceGetMaxMigDeviceCount", card) or 0)
        parts = [nvml.query("nvmlDeviceGetMigDeviceHandleByIndex", card, slot) for slot in slots]
    return [gpu for part in parts if part is not None and (gpu := _describe(card, part, memory, root)).uuid]


def _visible(cards: list[list[Gpu]], variable: str) -> list[Gpu]:
    """Apply CUDA_VISIBLE_DEVICES as CUDA does: read indices, UUIDs or UUID prefixes, up to the first bad entry."""
    chosen: list[Gpu] = []
    for entry in (word.strip() for word in variable.split(",")):
        if (index := sysfs.number(entry)) is not None:
            matches = cards[index][:1] if index < len(cards) else []
        else:
            matches = [gpu for parts in cards for gpu in parts if len(entry) > 4 and str(gpu.uuid).startswith(entry)]
        if len(matches) != 1 or matches[0] in chosen:
            break
        chosen += matches
    return chosen


def probe_gpus(memory: Memory, env: Mapping[str, str], root: Path, everything: bool = False) -> Found:
    with nvml.session() as present:
        if not present:
            return Found()
        cards = [parts for card in nvml.handles() if card is not None and (parts := _parts(card, memory, root))]
        driver, cuda = nvml.query("nvmlSystemGetDriverVersion"), nvml.query("nvmlSystemGetCudaDriverVersion")
    source = "NVML"
    if env.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID" and len({parts[0].name for parts in cards}) > 1:
        cards.sort(key=lambda parts: (parts[0].capability or (0, 0), parts[0].total_bytes or 0), reverse=True)
        source = "NVML; CUDA's fastest-first order is estimated"
    gpus = [parts[0] for parts in cards]
    if everything:
        gpus = [gpu for parts in cards for gpu in parts]
    elif (variable := env.get("CUDA_VISIBLE_DEVICES")) is not None:
        gpus, source = _visible(cards, variable), f"{source}, limited by CUDA_VISIBLE_DEVICES"
    numbered = tuple(dataclasses.replace(gpu, index=index) for index, gpu in enumerate(gpus))
    return Found(numbered, source, driver, (cuda // 1000, cuda % 1000 // 10) if cuda else None)


def in_cuda_order(seen_by_torch: tuple[Gpu, ...], seen_by_nvml: tuple[Gpu, ...], memory: Memory) -> tuple[Gpu, ...]:
    """Return NVML's readings with torch's indices, matched by UUID. A GPU that NVML lacks keeps torch's readings."""
    by_uuid = {str(gpu.uuid)[4:]: gpu for gpu in seen_by_nvml}  # NVML puts GPU- or MIG- in front
    merged = []
    for gpu in seen_by_torch:
        match = by_uuid.get(str(gpu.uuid).removeprefix("GPU-").removeprefix("MIG-"))
        if gpu.uuid is None and gpu.index < len(seen_by_nvml):  # torch before 2.5 gives no UUID
            match = seen_by_nvml[gpu.index]
        known = match or gpu
        unified = gpu.unified or known.unified
        merged.append(
            dataclasses.replace(
                known,
                index=gpu.index,
                total_bytes=known.total_bytes or gpu.total_bytes,
                free_bytes=memory.available_bytes if unified else known.free_bytes,
                capability=gpu.capability,
                unified=unified,
            )
        )
    return tuple(merged)

"""Counts usable cores: the least of the machine's cores, the affinity mask, the cgroup quota and Slurm's grant."""

import contextlib
import os
import platform
import re
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

import psutil

from yolotune.domain.machine import Cpu
from yolotune.probe import sysfs
from yolotune.probe.cgroup import Cgroups


def _affinity() -> tuple[int, ...] | None:
    with contextlib.suppress(AttributeError, psutil.Error):  # macOS has none
        return tuple(psutil.Process().cpu_affinity())
    return None


def _sysctl(name: str) -> str:
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        return subprocess.run(["sysctl", "-n", name], capture_output=True, text=True, timeout=2).stdout.strip()
    return ""


def _identity(root: Path) -> tuple[str | None, bool | None]:
    """Return the processor's name, and whether it has bf16 instructions that torch uses."""
    info = sysfs.text(root / "proc/cpuinfo")
    name = re.search(r"^(?:model name|Model)\s*:\s*(.+)", info, re.MULTILINE)
    if flags := re.search(r"^(?:flags|Features)\s*:(.*)", info, re.MULTILINE):
        return name[1] if name else None, bool({"avx512_bf16", "amx_bf16", "bf16"} & set(flags[1].split()))
    if sys.platform == "darwin":
        return _sysctl("machdep.cpu.brand_string") or None, None
    return platform.processor() or None, None


def probe_cpu(cgroups: Cgroups, env: Mapping[str, str], root: Path) -> Cpu:
    logical, affinity, quota = os.cpu_count() or 1, _affinity(), cgroups.cpu_quota()
    limits = [(logical, "all cores")]
    if affinity:
        limits.append((len(affinity), "affinity mask"))
    if quota:  # round down: a thread for a fraction of a core would only be throttled
        limits.append((max(1, int(quota[0])), quota[1]))
    for variable in ("SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE"):
        if granted := sysfs.number(env.get(variable, "")):
            limits.append((granted, f"Slurm ({variable})"))
    usable, source = min(limits, key=lambda limit: limit[0])
    name, bf16 = _identity(root)
    nodes = sorted((root / "sys/devices/system/node").glob("node[0-9]*"))
    return Cpu(
        usable=usable,
        logical=logical,
        source=source,
        name=name,
        physical=psutil.cpu_count(logical=False),
        affinity=affinity,
        quota=quota[0] if quota else None,
        numa={int(node.name[4:]): sysfs.cpu_list(sysfs.text(node / "cpulist")) for node in nodes},
        bf16=bf16,
        throttled_share=cgroups.throttled_share(),
    )


def busy_cores(cpu: Cpu, seconds: float = 0.25) -> float:
    """Return how many of our cores others are using now. Under a quota, they may freely use the host's other cores."""
    shares = psutil.cpu_percent(seconds, percpu=True)
    allowed = [shares[core] for core in cpu.affinity or range(len(shares)) if core < len(shares)]
    return max(0.0, sum(allowed) / 100 - (len(allowed) - cpu.usable))

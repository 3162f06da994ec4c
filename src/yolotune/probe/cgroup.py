"""Reads CPU and memory limits from control groups: v1, v2, or a hybrid in which each controller uses one of them."""

from pathlib import Path, PurePosixPath

from yolotune.probe import sysfs

_NO_LIMIT = 1 << 60  # v1 writes "none" as a number near 2**63


class Cgroups:
    def __init__(self, root: Path = Path("/")) -> None:
        self._root = root
        self._mounts = sysfs.mounts(root)
        lines = (line.split(":", 2) for line in sysfs.text(root / "proc/self/cgroup").splitlines())
        self._paths = {name: parts[2] for parts in lines if len(parts) == 3 for name in parts[1].split(",")}

    def _folders(self, controller: str) -> tuple[int, list[Path]]:
        """Return the controller's version, and its folders from ours upwards. Any may hold the tightest limit."""
        version = 1 if controller in self._paths else 2
        path = PurePosixPath(self._paths.get(controller if version == 1 else "", "/"))
        for mount in self._mounts:
            if mount.filesystem == ("cgroup2" if version == 2 else "cgroup") and (
                version == 2 or controller in mount.options
            ):
                inside = path.is_relative_to(mount.inner) and ".." not in path.parts
                own = path.relative_to(mount.inner) if inside else PurePosixPath()
                return version, [self._root / mount.point.lstrip("/") / part for part in (own, *own.parents)]
        return version, []

    def cpu_quota(self) -> tuple[float, str] | None:
        version, folders = self._folders("cpu")
        quotas = []
        for folder in folders:
            files = ["cpu.max"] if version == 2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
            values = [sysfs.number(word) for name in files for word in sysfs.text(folder / name).split()]
            if len(values) == 2 and values[0] and values[1]:
                quotas.append(values[0] / values[1])
        return (min(quotas), f"cgroup v{version} quota") if quotas else None

    def throttled_share(self) -> float | None:
        stats = (sysfs.counters(folder / "cpu.stat") for folder in self._folders("cpu")[1])
        return max((s.get("nr_throttled", 0) / s["nr_periods"] for s in stats if s.get("nr_periods")), default=None)

    def memory(self) -> tuple[int, int, str] | None:
        """Return the tightest memory limit, the fewest bytes free under any limit, and the limit's source.

        Page cache counts as free; shared memory does not.
        """
        version, folders = self._folders("memory")
        limit_files = ("memory.max", "memory.high") if version == 2 else ("memory.limit_in_bytes",)
        usage_file, prefix = ("memory.current", "") if version == 2 else ("memory.usage_in_bytes", "total_")
        limits, rooms = [], []
        for folder in folders:
            limit = min(sysfs.number(sysfs.text(folder / name)) or _NO_LIMIT for name in limit_files)
            if limit < _NO_LIMIT:
                stat = sysfs.counters(folder / "memory.stat")
                cache = stat.get(prefix + "active_file", 0) + stat.get(prefix + "inactive_file", 0)
                limits.append(limit)
                rooms.append(limit - max(0, (sysfs.number(sysfs.text(folder / usage_file)) or 0) - cache))
        return (min(limits), max(0, min(rooms)), f"cgroup v{version} limit") if limits else None

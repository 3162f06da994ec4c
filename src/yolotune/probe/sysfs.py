"""Reads the small text files under /proc and /sys. A missing or malformed file reads as unknown."""

import re
from dataclasses import dataclass
from pathlib import Path


def text(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def number(word: str) -> int | None:
    return int(word) if re.fullmatch(r"[0-9]{1,30}", word) else None


def counters(path: Path) -> dict[str, int]:
    pairs = (line.split() for line in text(path).splitlines())
    return {pair[0]: value for pair in pairs if len(pair) == 2 and (value := number(pair[1])) is not None}


def cpu_list(listed: str) -> tuple[int, ...]:
    """Read `0-3,8` as 0, 1, 2, 3, 8."""
    spans = re.findall(r"([0-9]{1,5})(?:-([0-9]{1,5}))?", listed)
    return tuple(cpu for first, last in spans for cpu in range(int(first), int(last or first) + 1))


@dataclass(frozen=True)
class Mount:
    device: str
    inner: str
    """The folder within the file system that is mounted. In a container, this is often not the file system's root."""
    point: str
    options: tuple[str, ...]
    filesystem: str
    source: str


def mounts(root: Path) -> list[Mount]:
    found = []
    for line in text(root / "proc/self/mountinfo").splitlines():
        before, _, after = line.partition(" - ")
        left, right = (
            [re.sub(r"\\([0-7]{3})", lambda m: chr(int(m[1], 8)), w) for w in s.split(" ")] for s in (before, after)
        )
        if len(left) >= 6 and len(right) >= 3:
            found.append(Mount(left[2], left[3], left[4], (*left[5].split(","), *right[2].split(",")), *right[:2]))
    return found

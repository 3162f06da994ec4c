"""Formats and parses sizes and durations."""

import math
import re

from yolotune.domain.errors import InputError

MIB = 1 << 20
GIB = 1 << 30
_NUMBER = r"(\d+(?:\.\d+)?)\s*"


def size(count: float | None) -> str:
    if count is None:
        return "unknown"
    for unit, scale in (("TiB", 1 << 40), ("GiB", GIB)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count / MIB:.0f} MiB" if count >= MIB else f"{count / 1024:.0f} KiB"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "unknown"
    if seconds < 100:
        return f"{seconds:.{1 if seconds >= 2 else 2}f} s"
    if seconds < 6000:
        return f"{seconds / 60:.1f} min"
    return f"{seconds / 3600:.1f} h" if seconds < 48 * 3600 else f"{seconds / 86400:.1f} days"


def whole_gib(count: float) -> int:
    return max(1, math.ceil(count / GIB))


def with_headroom(count: float, headroom: float) -> float:
    """Return the capacity that leaves the share `headroom` free when `count` bytes are used."""
    return count / (1 - headroom)


def parse_duration(text: str, option: str) -> float:
    """Read `90`, `90s`, `5m` or `1h30m` as seconds."""
    part = _NUMBER + r"(h|min|m|s|)\s*"
    tidy = text.strip().lower()
    if len(tidy) < 40 and re.fullmatch(rf"(?:{_NUMBER}(?:h|min|m)\s*)*(?:{_NUMBER}s?)?", tidy):
        seconds = sum(float(n) * {"h": 3600, "m": 60, "min": 60}.get(u, 1) for n, u in re.findall(part, tidy))
        if seconds > 0:
            return seconds
    raise InputError(f"{option} {text!r} is not a positive duration.", "Write it like 90s, 5m or 1h.")


def parse_size(text: str, option: str) -> int:
    """Read `64M` or `16GiB` as bytes, in powers of 1024 as Docker and Slurm do. A bare number is GiB."""
    match = re.fullmatch(_NUMBER + r"(?:([kmgt])(?:i?b|i)?)?", text.strip().lower())
    if not match or not float(match[1]):
        raise InputError(f"{option} {text!r} is not a positive size.", "Write it like 64M or 16G.")
    return int(float(match[1]) * (1 << 10 * (1 + "kmgt".index(match[2] or "g"))))

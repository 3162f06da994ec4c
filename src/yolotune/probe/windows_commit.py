"""Finds how much more memory Windows will commit. Its limit is RAM plus the page files, which grow when they fill."""

import contextlib
import ctypes
import functools
import os
import re
import shutil
import sys
from collections.abc import Sequence

from yolotune.domain.units import GIB, MIB

_SETTINGS = r"SYSTEM\CurrentControlSet\Control\Session Manager\Memory Management"


def largest_page_files(entries: Sequence[str], ram: int, now: int) -> int:
    """Return the total size in bytes to which the page files can grow. `now` is their current size.

    Each entry is a path, followed by the initial and maximum size in MiB unless Windows manages the file.
    A managed file grows to three times RAM or 4 GiB, whichever is larger, but at most to an eighth of its disk:
    https://learn.microsoft.com/troubleshoot/windows-client/performance/how-to-determine-the-appropriate-page-file-size-for-64-bit-versions-of-windows
    """
    largest = room = 0
    for entry in filter(None, entries):
        with contextlib.suppress(OSError):
            drive = os.environ.get("SYSTEMDRIVE", "C:") if entry.startswith("?") else entry[:2]
            disk, fixed = shutil.disk_usage(drive + "\\"), re.search(r" \d+ ([1-9]\d*)$", entry)
            largest += int(fixed[1]) * MIB if fixed else min(max(3 * ram, 4 * GIB), disk.total // 8)
            room += disk.free
    return max(now, min(largest, now + room))


if sys.platform == "win32":
    import winreg

    def _status() -> tuple[int, int, int] | None:
        """Return total RAM, the current commit limit, and the free part of that limit."""
        # MEMORYSTATUSEX: two DWORDs, the first its own length, then total and available physical memory and commit.
        status = (ctypes.c_uint64 * 8)(64)
        return (status[1], status[3], status[4]) if ctypes.windll.kernel32.GlobalMemoryStatusEx(status) else None

    def _entries() -> list[str]:
        with contextlib.suppress(OSError), winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, _SETTINGS) as key:
            return list(winreg.QueryValueEx(key, "PagingFiles")[0])
        return []

else:

    def _status() -> tuple[int, int, int] | None:
        return None

    def _entries() -> list[str]:
        return []


@functools.cache
def _largest_limit(ram: int, limit: int) -> int:
    return ram + largest_page_files(_entries(), ram, limit - ram)


def commit_free() -> int | None:
    if not (status := _status()):
        return None
    ram, limit, free = status
    return free + _largest_limit(ram, limit) - limit

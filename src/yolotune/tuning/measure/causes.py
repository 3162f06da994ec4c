"""Names the cause of a failure from what the child printed."""

import re

from yolotune.domain.out_of_memory import ON_THE_DEVICE, ON_THE_HOST
from yolotune.domain.trial import Status

# The first match wins. An open-files error also mentions shared memory, and a full /dev/shm says "No space left".
_SIGNS: tuple[tuple[Status, str], ...] = (
    ("open_files", r"Too many open files|received 0 items of ancdata"),
    ("shm", r"unable to allocate shared memory|insufficient shared memory|Bus error|unable to \w+ (to )?file </torch_"),
    ("disk_full", r"No space left on device|Disk quota exceeded|not enough space on the disk"),
    ("host_oom", ON_THE_HOST.pattern),
    ("gpu_oom", ON_THE_DEVICE.pattern),
    ("worker_killed", r"DataLoader worker \(pid.*(killed by signal|exited unexpectedly)"),
    ("bad_loss", r"BadLoss"),
    ("crash", r"AF_UNIX path too long"),
)
_PATTERNS = [(status, re.compile(sign)) for status, sign in _SIGNS]
# A worker prints these errors and carries on, while the trainer waits forever or continues as if nothing happened.
_NEVER_RECOVERS = {"open_files", "shm", "disk_full", "gpu_oom", "crash"}


def without_colours(text: str) -> str:
    return re.sub(r"\x1b\[[0-9;]*[A-Za-z]", "", text)


def _shown(message: str) -> str:
    return without_colours(message).strip()[:300]


def _line(text: str, match: re.Match[str]) -> str:
    line = text[text.rfind("\n", 0, match.start()) + 1 :].partition("\n")[0]
    return _shown(line.rstrip("\r").rpartition("\r")[2])


def diagnose(text: str) -> tuple[Status, str] | None:
    """Return the cause of failure that the text shows, and the line that shows it."""
    for status, pattern in _PATTERNS:
        if match := pattern.search(text):
            return status, _line(text, match)
    return None


def fatal(log: str) -> tuple[Status, str] | None:
    """Return the cause and its line if the log shows a failure that a running trial cannot recover from."""
    found = diagnose(log)
    return found if found and found[0] in _NEVER_RECOVERS else None


def of_failure(log: str, error: str | None, code: int | None, open_files: int | None) -> tuple[Status, str]:
    if found := diagnose(f"{error or ''}\n{log}"):
        return found
    if error and error.startswith(("EOFError", "ConnectionResetError")):  # a worker's pipe closed without a reason
        return ("open_files" if open_files and open_files <= 256 else "worker_killed"), _shown(error)
    if error is None and code == -9:
        return "host_oom", "The trainer was killed, as the kernel does when memory runs out."
    return "crash", _shown(error or f"The trainer ended with code {code}.")

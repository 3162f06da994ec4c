"""Samples a trainer's Python stacks without pausing it, if py-spy is installed and may read the process."""

import contextlib
import math
import os
import re
import shutil
import subprocess
import sysconfig
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from yolotune.domain.explanation import Phase

_RATE, _FEWEST = 25, 20  # samples per second, and the fewest samples that give a result
# A line is one stack, as frames of the form `function (file:line)` between semicolons, and then its count.
_TRAINING = re.compile(r"(^|;)(_do_train|train) \(")
_PHASES: dict[Phase, re.Pattern[str]] = {
    "validation": re.compile(r"(validator|val|val_dual)\.py:"),
    "checkpoint": re.compile(r";save_model \(|serialization\.py:"),
    "loader": re.compile(r"dataloaders?\.py:"),
}


def shares(record: str) -> dict[Phase, float]:
    """Return the share of the training thread's samples in each phase, from py-spy's raw output."""
    counts: Counter[Phase] = Counter()
    for stack, _, count in (line.rpartition(" ") for line in record.splitlines()):
        if _TRAINING.search(stack) and ";_setup_train (" not in stack and count.isdigit():
            counts[next((phase for phase, frame in _PHASES.items() if frame.search(stack)), "step")] += int(count)
    return {phase: count / counts.total() for phase, count in counts.items()} if counts.total() >= _FEWEST else {}


@contextlib.contextmanager
def sampled(pid: int, seconds: float) -> Iterator[dict[Phase, float]]:
    """Sample the process during the block. Yield a dict that gets each phase's share when the block ends."""
    found: dict[Phase, float] = {}
    program = shutil.which("py-spy", path=os.pathsep.join((sysconfig.get_path("scripts"), *os.get_exec_path())))
    if not program:
        yield found
        return
    with tempfile.TemporaryDirectory(prefix="yolotune-stacks-") as folder:
        file = Path(folder, "stacks")
        options = ["--nonblocking", "--idle", "--format=raw", f"--rate={_RATE}", f"--duration={math.ceil(seconds)}"]
        command = [program, "record", *options, f"--pid={pid}", f"--output={file}"]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as spy:
            try:
                yield found
                with contextlib.suppress(subprocess.TimeoutExpired, OSError):
                    spy.wait(5 + seconds)
                    found.update(shares(file.read_text(encoding="utf-8", errors="replace")))
            finally:
                spy.kill()

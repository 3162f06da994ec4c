"""Time to the first trial, and the supervising process's peak memory, on datasets of up to a million images."""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

from benchmarks import real
from yolotune.dataset.demo import generate

# The sweep runs in a process of its own, and stops as its first trial starts.
SWEEP = """
import sys, time, yolotune
from yolotune.report.progress import Progress

class Stop(Progress):
    def running(self, request):
        print(time.time(), open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
        sys.exit()

yolotune.sweep(sys.argv[1], model="yolo11n.yaml", device="cpu", progress=Stop())
"""


def linked(work, count):
    """Hard links to 64 real images and their labels, in one folder."""
    folder = work / f"linked-{count}"
    if not (folder / "complete").exists():
        generate(folder, train=64, val=64)
        for kind, suffix in (("images", "jpg"), ("labels", "txt")):
            for index in range(64, count):
                os.link(f"{folder}/{kind}/train/{index % 64:05}.{suffix}", f"{folder}/{kind}/train/{index:05}.{suffix}")
        (folder / "complete").touch()
    return folder / "data.yaml"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("counts", type=int, nargs="*", default=[10_000, 100_000, 1_000_000])
    parser.add_argument("--work", type=Path, default=Path("runs/benchmarks"))
    given = parser.parse_args()
    for images in given.counts:
        data, env = linked(given.work.absolute(), images), real.environment(given.work)
        start = time.time()
        ended, peak = subprocess.check_output([sys.executable, "-c", SWEEP, data], env=env, text=True).split()
        print(
            f"{images:>9,} images: first trial after {float(ended) - start:.1f} s, peak {int(peak) / 1024:.0f} MiB",
            flush=True,
        )

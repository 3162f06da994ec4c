"""How quickly the quick commands answer, and what the supervisor takes from a trial while it samples and displays."""

import os
import pty
import subprocess
import threading
import time
from statistics import median

import psutil

from benchmarks import jobs, real


def seconds(*words):
    start = time.monotonic()
    subprocess.run([*real.YOLOTUNE, *map(str, words)], check=True, stdout=subprocess.DEVNULL)
    return time.monotonic() - start


def supervise(job, work):
    """A smoke sweep on a terminal. Trials share the cores with the supervisor, so its CPU time bounds their loss."""
    ours, theirs = pty.openpty()
    threading.Thread(target=lambda: all(iter(lambda: os.read(ours, 1 << 16), b"")), daemon=True).start()
    words = [
        "sweep",
        job.data,
        "--model",
        job.model,
        "--imgsz",
        "320",
        "--preset",
        "smoke",
        "--fresh",
        "--out",
        work / "smoke.yaml",
    ]
    run = psutil.Popen(
        [*real.YOLOTUNE, *words], stdout=theirs, stderr=theirs, env=real.environment(work) | {"TERM": "xterm"}
    )
    start, peak, used, watched, before = time.monotonic(), 0, 0.0, 0.0, None
    while run.status() != psutil.STATUS_ZOMBIE:
        peak = max(peak, run.memory_info().rss)
        now = (time.monotonic(), sum(run.cpu_times()[:2]), {child.pid for child in run.children(recursive=True)})
        if before and now[2] == before[2] and len(now[2]) > 1 and now[0] - start > 5:  # one trial ran throughout
            watched, used = watched + now[0] - before[0], used + now[1] - before[1]
        before = now
        time.sleep(0.25)
    print(f"smoke sweep: exit {run.wait()} after {time.monotonic() - start:.0f} s")
    print(f"supervisor: {used / watched:.1%} of one core during trials, peak {peak >> 20} MiB")


if __name__ == "__main__":
    given = jobs.parser(__doc__).parse_args()
    for command in (["--help"], ["recommend", given.coco]):
        print(f"{command[0]}: {median(seconds(*command) for _ in range(5)):.2f} s", flush=True)
    supervise(jobs.reference("coco", given.coco, given.work).job, given.work)

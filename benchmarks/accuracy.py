"""Trains plain and planned runs to convergence, on oversized generated images with small objects, and compares mAP."""

import argparse
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from statistics import fmean, stdev

from benchmarks import real
from yolotune.dataset.demo import generate
from yolotune.domain.settings import Settings
from yolotune.inputs.arguments import build_job
from yolotune.probe import probe_machine

MAP = "metrics/mAP50-95(B)"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=Path("runs/benchmarks"))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--arms", nargs="+", default=["plain", "plan", "ranks"])
    parser.add_argument("--together", type=int, default=1, help="runs at once; nothing here is timed")
    given = parser.parse_args()
    work, cpu = given.work.absolute(), probe_machine().cpu
    data = work / "shapes" / "data.yaml"
    if not data.exists():
        generate(data.parent, train=384, val=128, width=480, smallest=0.06)
    # With so few images, stepping on every batch converges in a quarter of the time.
    args = {"model": "yolo11n.yaml", "imgsz": 96, "device": "cpu", "epochs": given.epochs, "nbs": 16}
    job = build_job(data, args)
    plan = Settings(threads=2, channels_last=True, allocator="glibc", staged=True, amp="bf16" if cpu.bf16 else "off")
    commands = {
        "plain": [*real.plain(job), f"epochs={job.epochs}", "nbs=16"],
        "plan": real.write_plan(work / "accuracy-plan.yaml", job, plan),
        "ranks": real.write_plan(work / "accuracy-ranks.yaml", job, replace(plan, ranks=2, threads=1)),
    }
    for arm in given.arms:
        with ThreadPoolExecutor(given.together) as pool:
            runs = list(
                pool.map(
                    lambda seed, a=arm: real.train([*commands[a], f"seed={seed}"], work, f"{a}-{seed}"),
                    range(given.seeds),
                )
            )
        final, earlier = ([float(run.rows[epoch][MAP]) for run in runs] for epoch in (-1, -6))
        print(
            f"{arm}: mAP50-95 {', '.join(f'{v:.3f}' for v in final)}; mean {fmean(final):.3f}, sd {stdev(final):.3f}; "
            f"five epochs earlier {fmean(earlier):.3f}",
            flush=True,
        )


if __name__ == "__main__":
    main()

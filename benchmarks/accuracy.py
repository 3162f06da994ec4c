"""Trains plain and planned runs to convergence, on oversized generated images with small objects, and compares mAP."""

import argparse
import math
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from statistics import fmean, stdev, variance

from benchmarks import real
from yolotune import knobs
from yolotune.dataset.demo import generate
from yolotune.domain.settings import Settings
from yolotune.inputs.arguments import build_job
from yolotune.probe import probe_machine

MAP = "metrics/mAP50-95(B)"
_T = {2: 4.303, 3: 2.776, 4: 2.447, 5: 2.306, 6: 2.228, 7: 2.179, 8: 2.145}  # by the seeds in each arm


def difference(ours, plain):
    """With its 95% interval, by Student's t for two samples of one size."""
    apart, error = fmean(ours) - fmean(plain), math.sqrt((variance(ours) + variance(plain)) / len(ours))
    reach = error * _T[min(len(ours), max(_T))]
    return f"{apart:+.4f} ({apart - reach:+.4f} to {apart + reach:+.4f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=Path("runs/benchmarks"))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--arms", nargs="+", default=["plain", "accelerations", "plan", "ranks"])
    parser.add_argument("--optimizer", default="auto")
    parser.add_argument("--together", type=int, default=1, help="runs at once; nothing here is timed")
    given = parser.parse_args()
    work, cpu = given.work.absolute(), probe_machine().cpu
    data = work / "shapes" / "data.yaml"
    if not data.exists():
        generate(data.parent, train=384, val=128, width=480, smallest=0.06)
    # With so few images, stepping on every batch converges in a quarter of the time.
    args = {"model": "yolo11n.yaml", "imgsz": 96, "device": "cpu", "epochs": given.epochs, "nbs": 16}
    args |= {"optimizer": given.optimizer}
    job = build_job(data, args)
    plan = Settings(threads=2, channels_last=True, allocator="glibc", staged=True, amp="bf16" if cpu.bf16 else "off")
    bundle = tuple(name for name, each in knobs.ACCELERATIONS.items() if not each.setting)
    accelerated, finals = Settings(channels_last=True, amp=plan.amp, accelerations=bundle), {}
    commands = {
        "plain": [*real.plain(job), "nbs=16", f"optimizer={given.optimizer}"],
        "muon": real.write_plan(work / "accuracy-muon.yaml", job, Settings(accelerations=("muon",))),
        "plan": real.write_plan(work / "accuracy-plan.yaml", job, plan),
        "accelerations": real.write_plan(work / "accuracy-all.yaml", job, accelerated),
        "ranks": real.write_plan(work / "accuracy-ranks.yaml", job, replace(plan, ranks=2, threads=1)),
    }
    pool = ThreadPoolExecutor(given.together)
    started = {
        arm: [pool.submit(real.train, [*commands[arm], f"seed={s}"], work, f"{arm}-{s}") for s in range(given.seeds)]
        for arm in sorted(given.arms, key=lambda arm: arm != "plain")  # the others are compared with it
    }
    for arm, futures in started.items():
        try:
            runs = [future.result() for future in futures]
        except BaseException:
            pool.shutdown(cancel_futures=True)
            raise
        final, earlier = ([float(run.rows[epoch][MAP]) for run in runs] for epoch in (-1, -6))
        print(
            f"{arm}: mAP50-95 {', '.join(f'{v:.3f}' for v in final)}; mean {fmean(final):.3f}, sd {stdev(final):.3f}; "
            f"five epochs earlier {fmean(earlier):.3f}",
            flush=True,
        )
        finals[arm] = final
        if arm != "plain" and "plain" in finals:
            print(f"  against plain: {difference(final, finals['plain'])}", *re.findall("yolotune: .*", runs[0].output))


if __name__ == "__main__":
    main()

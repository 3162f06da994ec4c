"""On a CUDA machine, offline: real epochs of plain defaults, batch=-1, the config and the plan, side by side.

A plan that is the same as the config is not run again.
The sweep's trials are recorded as benchmarks/grids/gpu/NAME.jsonl, in the form that the yardstick's grids have.
"""

import argparse
import re
import sys
from pathlib import Path

from benchmarks import grids, jobs, real
from yolotune.dataset.demo import generate
from yolotune.inputs.arguments import build_job
from yolotune.probe import probe_machine
from yolotune.store.results import read_result

# The first validation is slow, and meanwhile the workers prefetch much of a short second epoch.
UNTIMED_EPOCHS = 2


def record_name(machine):
    return "gpu/" + re.sub(r"\W+", "-", str(machine.gpus[0].name).lower())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--coco", type=Path, help="a folder with coco128; without it, images are generated")
    parser.add_argument("--work", type=Path, default=Path("runs/benchmarks"))
    parser.add_argument("--device", default="0", help="cpu checks this script without a GPU")
    parser.add_argument("--images", type=int, default=4096)
    parser.add_argument("--imgsz", type=int, default=640)
    parser.add_argument("--epochs", type=int, default=UNTIMED_EPOCHS + 2)
    parser.add_argument("--budget", default="5m")
    given = parser.parse_args()
    machine, work = probe_machine(), given.work.absolute()
    if not machine.gpus and given.device != "cpu":
        print("Skipped: there is no CUDA GPU.")
        sys.exit()
    if given.coco:
        data = jobs.repeated_coco(given.coco, work, given.images)
    else:
        data = generate(work / "gpu-shapes", train=given.images, val=given.images // 16, width=2 * given.imgsz)
    job = build_job(data, {"model": "yolo11n.yaml", "imgsz": given.imgsz, "device": given.device})
    config = real.sweep(job, work, "gpu", "--budget", given.budget)
    result = read_result(config.with_suffix(".json"))
    if machine.gpus:
        grids.save(record_name(machine), result, {}, result.trials)
    arms = {
        "defaults": (real.plain(job), result.baseline),
        "config": ([real.YOLO, "train", f"cfg={config}"], result.config),
        "plan": (real.with_plan_of(config), result.plan),
        "autobatch": ([*real.plain(job), "batch=-1"], None),
    }
    if result.plan.settings == result.config.settings:
        del arms["plan"]
    print(f"On {machine.label}, after a sweep of {result.elapsed_seconds:.0f} s:")
    epochs = {}
    for name, (command, answer) in arms.items():
        run = real.train_in_turns({name: command}, work, 1, given.epochs)[name][0]
        epochs[name] = run.epoch_seconds_after(UNTIMED_EPOCHS)
        print(f"{name}: {epochs[name]:.2f} s an epoch, {epochs['defaults'] / epochs[name]:.2f}× the defaults")
        if answer:
            whole = answer.setup_seconds + given.epochs * answer.epoch_seconds
            print(f"  {answer.settings}: predicted {answer.epoch_seconds:.2f} s, {answer.speedup or 1:.2f}×")
            print(f"  the whole command took {run.wall_seconds:.0f} s, predicted {whole:.0f} s", flush=True)


if __name__ == "__main__":
    main()

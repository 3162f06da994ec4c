"""On a CUDA machine, offline: real epochs of plain defaults, batch=-1, the config and the plan, side by side.

The sweep's trials are recorded as benchmarks/grids/gpu/NAME.jsonl, in the form that the yardstick's grids have.
"""

import argparse
import re
import sys
from pathlib import Path

from benchmarks import grids, real
from yolotune.dataset.demo import generate
from yolotune.inputs.arguments import build_job
from yolotune.inputs.saved import read_result
from yolotune.probe import probe_machine


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=Path("runs/benchmarks"))
    parser.add_argument("--device", default="0", help="cpu checks this script without a GPU")
    parser.add_argument("--images", type=int, default=1280)
    parser.add_argument("--imgsz", type=int, default=640)
    parser.add_argument("--budget", default="150s")
    given = parser.parse_args()
    machine, work = probe_machine(), given.work.absolute()
    if not machine.gpus and given.device != "cpu":
        print("Skipped: there is no CUDA GPU.")
        sys.exit()
    data = generate(work / "gpu-shapes", train=given.images, val=given.images // 10, width=2 * given.imgsz)
    job = build_job(data, {"model": "yolo11n.yaml", "imgsz": given.imgsz, "device": given.device})
    config = real.sweep(job, work, "gpu", "--budget", given.budget)
    result = read_result(config.with_suffix(".json"))
    if machine.gpus:
        grids.save("gpu/" + re.sub(r"\W+", "-", str(machine.gpus[0].name).lower()), result, {}, result.trials)
    commands = {
        "defaults": real.plain(job),
        "autobatch": [*real.plain(job), "batch=-1"],
        "config": [real.YOLO, "train", f"cfg={config}"],
        "plan": [*real.YOLOTUNE, "train", config.with_suffix(".plan.yaml")],
    }
    epochs = {
        name: real.train([*command, "epochs=3", "close_mosaic=0"], work, name).epoch_seconds
        for name, command in commands.items()
    }
    for name, seconds in epochs.items():
        print(f"{name}: {seconds:.1f} s an epoch, {epochs['defaults'] / seconds:.2f}× the defaults, on {machine.label}")


if __name__ == "__main__":
    main()

"""On a CUDA machine, offline and within ten minutes: `verify`, then real epochs at batch 16 with and without graphs.

Each run's second epoch is timed, with its validation and checkpoint. The runs share one process, so that CUDA starts
once, and come in order of importance: the clock ends the last ones. Results go to benchmarks/grids/gpu as they come.
"""

import argparse
import contextlib
import gc
import json
import os
import sys
import threading
import time
from pathlib import Path

import yolotune
from benchmarks import gpu, jobs, real
from benchmarks.operators import ALL
from yolotune.dataset.demo import generate
from yolotune.domain.settings import Settings
from yolotune.inputs.arguments import build_job
from yolotune.probe import probe_machine
from yolotune.training.lifeline import exit_with_children

HEADLINE, OTHERS = "yolo11n.yaml", ("yolo26n.yaml", "yolo11m.yaml", "yolo11n-seg.yaml")
RIVALS = {"batch=-1": {"batch": -1}, "compile=True": {"compile": True}}
TARGET = 3.0


class Timed(BaseException):
    pass


def second_epoch(model, train):
    from ultralytics import YOLO

    from yolotune.training.compat import loaders

    def note(trainer):
        starts.append(time.perf_counter())
        if len(starts) == 3:
            for loader in loaders.of(trainer):
                loaders.close(loader)
            raise Timed

    network, starts = YOLO(model), []
    network.add_callback("on_train_epoch_start", note)
    with contextlib.suppress(Timed):
        train(network)
    return starts[2] - starts[1]


def parse():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--coco", type=Path, help="a folder with coco128; without it, images are generated")
    parser.add_argument("--work", type=Path, default=Path("runs/benchmarks"))
    parser.add_argument("--device", default="0", help="cpu checks this script without a GPU")
    parser.add_argument("--images", type=int, default=4096, help="for YOLO11n; the other models get a quarter")
    parser.add_argument("--imgsz", type=int, default=640)
    parser.add_argument("--minutes", type=float, default=9.7)
    return parser.parse_args()


def main():
    given, machine = parse(), probe_machine()
    if not machine.gpus and given.device != "cpu":
        print("Skipped: there is no CUDA GPU.")
        return
    work, epochs = given.work.absolute(), {}
    os.environ.update(real.environment(work), YOLO_VERBOSE="false")
    record = (
        jobs.HERE / "grids" / f"{gpu.record_name(machine)}-graphs" if machine.gpus else work / "graphs"
    ).with_suffix(".json")
    clock = threading.Timer(60 * given.minutes, lambda: (print("The time is up.", flush=True), exit_with_children(0)))
    clock.daemon = True
    clock.start()
    amp = "fp16" if given.device != "cpu" else "off"
    loader = {"workers": min(16, machine.cpu.usable), "cache": "ram"}
    settings = Settings(batch=16, device=given.device, amp=amp, accelerations=ALL, **loader)

    def job_of(model):
        count, task = given.images // (1 if model == HEADLINE else 4), "segment" if "-seg" in model else "detect"
        if given.coco and task == "detect":
            data = jobs.repeated_coco(given.coco, work, count)
        else:
            data = generate(work / f"graphs-{task}-{count}", task, count, max(2, count // 16), given.imgsz)
        return build_job(data, {"model": model, "imgsz": given.imgsz, "device": given.device})

    def plan_of(model):
        return real.write_plan(work / "graphs.plan.yaml", job_of(model), settings)[-1]

    def run(model, name):
        args, job = {"project": str(work / "runs"), "plots": False}, job_of(model)
        plain = args | {"data": job.data, "imgsz": job.imgsz, "device": job.device} | RIVALS.get(name, {})
        train = (lambda m: yolotune.train(plan_of(model), m, **args)) if name == "ours" else lambda m: m.train(**plain)
        mine = epochs.setdefault(model, {})
        mine[name] = second_epoch(model, train)
        print(f"{model}, {name}: {mine[name]:.2f} s an epoch, {mine['plain'] / mine[name]:.2f}× plain", flush=True)
        record.write_text(json.dumps({"machine": machine.label, "settings": str(settings), "epoch_seconds": epochs}))
        gc.collect()

    checks = yolotune.verify(plan_of(HEADLINE)).checks
    print("verify:", ", ".join(f"{check.name} {check.status} {check.reason}".strip() for check in checks), flush=True)
    for model in (HEADLINE, *OTHERS):
        run(model, "plain")
        run(model, "ours")
    reached = epochs[HEADLINE]["plain"] / epochs[HEADLINE]["ours"] >= TARGET
    print(f"The target of {TARGET:.0f}× is {'met' if reached else 'missed'}.", flush=True)
    for model in (HEADLINE, *OTHERS):
        for name in RIVALS:
            run(model, name)
    sys.exit(0 if all(check.passed for check in checks) else 1)


if __name__ == "__main__":
    main()

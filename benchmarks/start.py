"""The time to a large job's first step, and its workers' private memory after an epoch's worth of samples."""

import re
import shutil
import subprocess
import sys
import time

from PIL import Image

from benchmarks import jobs, real, tasks
from benchmarks.turns import in_order
from yolotune.domain.settings import Settings
from yolotune.inputs.arguments import build_job

SCRIPT = """
import os, resource, sys, time, psutil
from ultralytics import YOLO
from ultralytics.models.yolo.detect import DetectionTrainer

def leave(*figures):
    print("FIGURES", *figures, flush=True)
    for child in psutil.Process().children():
        child.kill()
    os._exit(0)

def step(trainer):
    if "memory" not in sys.argv:
        leave(time.time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
    for _ in trainer.train_loader:
        pass
    first, second = (psutil.Process(each.pid).memory_full_info().uss for each in trainer.train_loader.iterator._workers)
    leave((first + second) / 2**20)

class Trainer(DetectionTrainer):
    yolotune_may_add_processes = True

model = YOLO("yolo11n.yaml")
model.add_callback("on_pretrain_routine_start", lambda trainer: setattr(trainer.args, "workers", 2))  # 0 on a CPU
model.add_callback("on_train_batch_start", step)
model.train(Trainer, data=sys.argv[1], project=sys.argv[2], imgsz=64, device="cpu", mosaic=0, plots=False)
"""


def thumbnail(original, target):
    Image.open(original).resize((64, 48)).save(target)
    return target


def main():
    parser = jobs.parser(__doc__)
    parser.add_argument("--images", type=int, default=200_000)
    starts = "first", "unchanged", "changed", "memory"
    parser.add_argument("--parts", nargs="+", choices=starts, default=starts)
    given = parser.parse_args()
    work = given.work.absolute()
    data = tasks.dataset(given.coco, work, "detect", given.images, thumbnail)
    (script := work / "start_job.py").write_text(SCRIPT)
    names = "image_cache", "scan", "labels", "validation", "checkpoint"
    job = build_job(data, {"model": "yolo11n.yaml", "imgsz": 64, "device": "cpu"})
    plan = real.write_plan(work / "start.plan.yaml", job, Settings(workers=2, accelerations=names))[-1]
    programs = {"plain": [sys.executable], "ours": [*real.YOLOTUNE, "run", "--plan", plan]}
    for number, part in enumerate(given.parts):
        for side in in_order(programs, number):
            if part == "first":
                tasks.forget_scans(data)
                shutil.rmtree(work / "cache" / "scans", ignore_errors=True)
            elif part == "changed":
                (data.parent / "labels/train/000000.txt").write_text(f"0 0.5 0.5 0.1 {time.time() % 1:.4f}\n")
            start, words = time.time(), [*programs[side], script, data, real.run_folder(work, "start"), part, side]
            done = subprocess.run(words, env=real.environment(work), capture_output=True, text=True, check=True)
            first, *peak = map(float, re.findall("FIGURES (.*)", done.stdout)[0].split())
            figures = f"{first - start:.1f} s, {peak[0]:.0f} MiB" if peak else f"{first:.0f} MiB in two workers"
            print(f"{part}, {side}: {figures}", flush=True)


if __name__ == "__main__":
    main()

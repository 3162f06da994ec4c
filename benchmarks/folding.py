"""Validation of coco with and without `folding`, in turns inside one untimed run."""

import os
import time
from statistics import median

from benchmarks import jobs, real
from benchmarks.turns import take_turns

JOBS = [("yolo11n.yaml", 320), ("yolo26n.yaml", 128), ("yolo11s.yaml", 224)]
ROUNDS = 12


def timed(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def main():
    given = jobs.parser(__doc__).parse_args()
    os.environ.update(real.environment(given.work))
    from ultralytics import YOLO

    import yolotune
    from yolotune.training.accelerations.folding import Folding

    folded, gains = Folding.validate, []

    def in_turns(self, trainer, plain):
        sides = {"plain": plain, "folded": lambda: folded(self, trainer, plain)}
        seconds = take_turns(sides, ROUNDS, lambda name: timed(sides[name]))
        gains.append((len(trainer.test_loader.dataset), median(seconds["plain"]) / median(seconds["folded"])))
        return plain()

    Folding.validate = in_turns
    yolotune.enable()
    data, folder = jobs.reference("coco", given.coco, given.work).job.data, real.run_folder(given.work, "folding")
    args = {"data": data, "epochs": 1, "device": "cpu", "plots": False, "project": folder, "exist_ok": True}
    cases = [(model, size, split) for split in ("val", "train") for model, size in JOBS]
    for model, size, split in cases:
        YOLO(model).train(imgsz=size, split=split, **args)
    for (model, size, _), (images, gain) in zip(cases, gains, strict=True):
        print(f"{model} at {size} px, {images} images: validation is {gain:.2f} times as fast")


if __name__ == "__main__":
    main()

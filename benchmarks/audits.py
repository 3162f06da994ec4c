"""What an audit costs: in one real run with every acceleration, every other step is audited."""

import os
import time
from statistics import median

from benchmarks import jobs, real
from benchmarks.operators import ALL

STEPS = (1000, 10_000, 100_000)


def main():
    parser = jobs.parser(__doc__)
    parser.add_argument("--device", default="cpu")
    given = parser.parse_args()
    os.environ.update(real.environment(given.work), YOLO_VERBOSE="false")

    from ultralytics import YOLO

    from yolotune.domain.settings import Settings
    from yolotune.training import device
    from yolotune.training.accelerations.checks import audit
    from yolotune.training.apply import Applied
    from yolotune.training.compat import models

    early, every, seconds, starts = audit._EARLY, audit._LATER_EVERY, ([], []), []

    def start(trainer):
        audit._EARLY, audit._LATER_EVERY = (), 1 if len(starts) % 2 else 10**9
        starts.append(time.perf_counter())

    def end(trainer):
        device.synchronise(trainer.device)
        seconds[(len(starts) - 1) % 2].append(time.perf_counter() - starts[-1])

    model, data = YOLO("yolo11n.yaml"), jobs.coco(given.coco, given.work)
    model.add_callback("on_train_batch_start", start)
    model.add_callback("on_train_batch_end", end)
    applied = Applied(Settings(batch=8, device=given.device, accelerations=ALL), check=True)
    job = {"imgsz": 320, "batch": 8, "nbs": 8, "epochs": 3, "close_mosaic": 0, "val": False, "plots": False}
    with applied.process():
        trainer = applied.trainer(models.stock_trainer(model))
        model.train(trainer, data=data, project=given.work.absolute() / "runs", device=given.device, **job)
    plain, audited = (median(each[4:]) for each in seconds)
    shares = (f"{(len(early) + steps // every) * (audited / plain - 1) / steps:.2%} of {steps:,}" for steps in STEPS)
    print(f"A step takes {plain:.3f} s, and {audited:.3f} s with every audit: {', '.join(shares)} steps.")


if __name__ == "__main__":
    main()

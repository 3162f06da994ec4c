"""How long `yolotune estimate` takes on coco, and its projections against real epochs, plain and tuned."""

import json
import math
import subprocess
import time

from benchmarks import jobs, real
from yolotune import storage
from yolotune.domain.forecast import Forecast
from yolotune.inputs.arguments import build_job

TIMED_SECONDS = 25


def main():
    parser = jobs.parser(__doc__)
    parser.add_argument("--models", default="yolo11n.yaml,yolo11s.yaml,yolo11m.yaml")
    parser.add_argument("--sizes", default="160,320")
    parser.add_argument("--longest", type=float, default=math.inf, help="seconds; longer epochs are not trained")
    given = parser.parse_args()
    data, work, start = jobs.coco(given.coco, given.work), given.work, time.monotonic()
    words = ["estimate", data, "--model", given.models, "--imgsz", given.sizes, "--device", "cpu", "--json"]
    printed = subprocess.run([*real.YOLOTUNE, *words], env=real.environment(work), stdout=subprocess.PIPE, check=True)
    print(f"The estimate took {time.monotonic() - start:.0f} s.", flush=True)
    for each in storage.load(Forecast, json.loads(printed.stdout)).jobs:
        job = build_job(data, {"model": each.model, "imgsz": each.imgsz, "device": "cpu"})
        tuned = real.write_plan(work / "estimate.plan.yaml", job, each.plan.settings)
        for name, projection, command in (("plain", each.baseline, real.plain(job)), ("tuned", each.plan, tuned)):
            if projection.epoch_seconds > given.longest:
                print(f"{each.model} at {each.imgsz}, {name}: projected {projection.epoch_seconds:.1f} s, not trained")
                continue
            epochs = 1 + max(1, int(TIMED_SECONDS / projection.epoch_seconds))  # the first is not timed
            seconds = real.train([*command, f"epochs={epochs}", "close_mosaic=0"], work, name).epoch_seconds
            print(
                f"{each.model} at {each.imgsz}, {name}: projected {projection.epoch_seconds:.1f} s, "
                f"real {seconds:.1f} s ({projection.epoch_seconds / seconds - 1:+.0%}); {projection.settings}",
                flush=True,
            )


if __name__ == "__main__":
    main()

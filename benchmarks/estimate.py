"""How long `yolotune estimate` takes on coco, and its projections against real epochs, plain and tuned.

A shared machine's speed drifts, so each job is also estimated alone, between its plain and its tuned training.
"""

import json
import math
import subprocess
import time

from benchmarks import jobs, real
from yolotune.domain import records
from yolotune.domain.forecast import Forecast
from yolotune.inputs.arguments import build_job

TIMED_SECONDS = 25


def estimated(data, work, models, sizes):
    words = ["estimate", data, "--model", models, "--imgsz", str(sizes), "--device", "cpu", "--json"]
    printed = subprocess.run([*real.YOLOTUNE, *words], env=real.environment(work), stdout=subprocess.PIPE, check=True)
    return records.load(Forecast, json.loads(printed.stdout)).jobs


def main():
    parser = jobs.parser(__doc__)
    parser.add_argument("--models", default="yolo11n.yaml,yolo11s.yaml,yolo11m.yaml")
    parser.add_argument("--sizes", default="160,320")
    parser.add_argument("--longest", type=float, default=math.inf, help="seconds; longer epochs are not trained")
    given = parser.parse_args()
    data, work, start = jobs.coco(given.coco, given.work), given.work, time.monotonic()
    table = estimated(data, work, given.models, given.sizes)
    print(f"The estimate took {time.monotonic() - start:.0f} s.", flush=True)

    def real_seconds(command, projection):
        epochs = 1 + max(1, int(TIMED_SECONDS / projection.epoch_seconds))  # the first is not timed
        return real.train_in_turns({"estimate": command}, work, 1, epochs)["estimate"][0].epoch_seconds

    for row in (row for row in table if row.baseline.epoch_seconds <= given.longest):
        job = build_job(data, {"model": row.model, "imgsz": row.imgsz, "device": "cpu"})
        plain = real_seconds(real.plain(job), row.baseline)
        (alone,) = estimated(data, work, row.model, row.imgsz)
        tuned = real_seconds(real.write_plan(work / "estimate.plan.yaml", job, row.plan.settings), row.plan)
        for side, seconds in (("baseline", plain), ("plan", tuned)):
            first, second = getattr(row, side), getattr(alone, side)
            other = ", with other settings" * (first.settings != second.settings)
            print(
                f"{row.model} at {row.imgsz}, {side}: real {seconds:.1f} s; in the table {first.epoch_seconds:.1f} s "
                f"({first.epoch_seconds / seconds - 1:+.0%}); alone {second.epoch_seconds:.1f} s "
                f"({second.epoch_seconds / seconds - 1:+.0%}{other})",
                flush=True,
            )


if __name__ == "__main__":
    main()

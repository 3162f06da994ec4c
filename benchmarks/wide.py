"""Times whole commands, plain and ours, over tasks, models, optimizers, dataset sizes and interfaces.

Each is a first run: no label has been scanned, no image is cached, and nothing has been timed. Plots are on.
"""

import shutil
import subprocess
import sys
import time
from typing import NamedTuple

from benchmarks import jobs, real, tasks
from benchmarks.turns import in_order


class Cell(NamedTuple):
    labels: str
    model: str
    optimizer: str
    images: int
    imgsz: int
    epochs: int
    interface: str


CELLS = (
    Cell("detect", "yolo11n", "AdamW", 128, 416, 3, "train"),
    Cell("detect", "yolo11s", "SGD", 96, 256, 6, "run"),
    Cell("detect", "yolo26n", "MuSGD", 128, 256, 9, "enable"),
    Cell("detect", "yolo26n", "SGD", 6000, 96, 1, "train"),
    Cell("segment", "yolo11n", "MuSGD", 2000, 128, 2, "run"),
    Cell("segment", "yolo11n-seg", "AdamW", 128, 256, 9, "run"),
    Cell("segment", "yolo11n-seg", "SGD", 2700, 128, 1, "enable"),
    Cell("segment", "yolo26n-seg", "MuSGD", 96, 288, 5, "train"),
    Cell("segment", "yolo26n-seg", "AdamW", 1500, 96, 2, "train"),
    Cell("pose", "yolo11n-pose", "SGD", 128, 288, 8, "enable"),
    Cell("pose", "yolo11n-pose", "MuSGD", 2400, 96, 2, "train"),
    Cell("pose", "yolo26n-pose", "AdamW", 128, 224, 11, "run"),
    Cell("obb", "yolo11n-obb", "AdamW", 1600, 160, 2, "run"),
    Cell("obb", "yolo11n-obb", "MuSGD", 128, 352, 5, "enable"),
    Cell("obb", "yolo26n-obb", "SGD", 128, 224, 12, "train"),
    Cell("classify", "yolo11n-cls", "AdamW", 256, 224, 17, "train"),
    Cell("classify", "yolo11n-cls", "SGD", 12000, 64, 1, "run"),
    Cell("classify", "yolo11s-cls", "MuSGD", 256, 128, 18, "enable"),
    Cell("classify", "yolo26n-cls", "MuSGD", 2600, 128, 3, "run"),
    Cell("classify", "yolo26n-cls", "SGD", 512, 96, 24, "enable"),
)
_SCRIPT = "{first}\nfrom ultralytics import YOLO\n\nYOLO({model!r}).train(**{args!r})\n"


def command(cell, side, data, work):
    args = {"data": str(data), "imgsz": cell.imgsz, "epochs": cell.epochs, "optimizer": cell.optimizer, "device": "cpu"}
    args |= {"close_mosaic": 0, "project": str(real.run_folder(work, "wide")), "name": side, "exist_ok": True}
    model, ours = f"{cell.model}.yaml", side == "ours"
    if cell.interface == "train":
        words = (f"{key}={value}" for key, value in args.items())
        return [*(real.YOLOTUNE if ours else [real.YOLO]), "train", f"model={model}", *words]
    first = "import yolotune; yolotune.enable()" if ours and cell.interface == "enable" else ""
    (script := work.absolute() / "wide_job.py").write_text(_SCRIPT.format(first=first, model=model, args=args))
    return [*([*real.YOLOTUNE, "run"] if ours and cell.interface == "run" else [sys.executable]), script]


def seconds(cell, side, coco, work):
    data = tasks.dataset(coco, work, cell.labels, cell.images)
    tasks.forget_scans(data)
    shutil.rmtree(cache := work.absolute() / "wide-cache", ignore_errors=True)
    words, env = command(cell, side, data, work), real.environment(work) | {"YOLOTUNE_CACHE": str(cache)}
    with (work / f"wide-{side}.log").open("w") as log:
        start = time.monotonic()
        subprocess.run(words, env=env, stdout=log, stderr=log, check=True)
        return time.monotonic() - start


def main():
    parser = jobs.parser(__doc__)
    parser.add_argument("--cells", type=int, nargs="+", default=range(len(CELLS)), help="their numbers, from 0")
    parser.add_argument("--share", type=float, default=1.0, help="of each job, for a quick look")
    given = parser.parse_args()
    for number in given.cells:
        cell = CELLS[number]
        epochs = max(1, round(given.share * cell.epochs))
        cell = cell._replace(epochs=epochs, images=round(cell.images * min(1, given.share * cell.epochs / epochs)))
        took = {side: seconds(cell, side, given.coco, given.work) for side in in_order(("plain", "ours"), number)}
        times = f"{took['plain']:.0f} s", f"{took['ours']:.0f} s", f"{took['plain'] / took['ours']:.2f}×"
        print(f"| {' | '.join(map(str, (*cell, *times)))} |", flush=True)


if __name__ == "__main__":
    main()

"""The host's CPU time for one training sample, with polygon labels and for classification, against plain's RAM cache.

The time is that of a real loader's worker and of the trainer's process together. The device's own work is left out.
"""

import os
from statistics import fmean

from benchmarks import jobs, loading, real, tasks
from benchmarks.turns import take_turns

_POLYGON_ARMS = ("polygons",), ("image_cache", "polygons"), ("augment", "image_cache", "polygons")
CASES = {  # the labels, the task, the size and our arms
    "detection with polygons": ("segment", "detect", 640, _POLYGON_ARMS),
    "segmentation": ("segment", "segment", 640, _POLYGON_ARMS),
    "classification": ("classify", "classify", 224, (("classification",), ("classification", "image_cache"))),
}


def main():
    parser = jobs.parser(__doc__)
    parser.add_argument("--rounds", type=int, default=2)
    given = parser.parse_args()
    os.environ.update(real.environment(given.work), YOLO_VERBOSE="false")
    for name, (labels, task, imgsz, arms) in CASES.items():
        data = tasks.dataset(given.coco, given.work, labels, 384)
        images = data / "train" if task == "classify" else data.parent / "images" / "train"
        launching = 0 if task == "classify" else loading.launching_seconds(images)

        def measure(names, images=images, imgsz=imgsz, task=task, launching=launching):
            cache = "image_cache" not in names and "ram"
            return loading.host_seconds(images, names, imgsz, task=task, cache=cache) + launching * ("augment" in names)

        seconds = {names: fmean(each) for names, each in take_turns([(), *arms], given.rounds, measure).items()}
        for names, each in seconds.items():
            print(f"{name}, {' + '.join(names) or 'plain'}: {1000 * each:.2f} ms, {each / seconds[()]:.2f}", flush=True)


if __name__ == "__main__":
    main()

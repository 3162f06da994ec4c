"""The host's CPU time for one training sample, with polygon labels and for classification, against plain's RAM cache.

The time is that of a real loader's worker and of the trainer's process together. The device's own work is left out.
"""

import functools
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from statistics import fmean

from benchmarks import jobs, loading, real, tasks
from benchmarks.turns import take_turns

_POLYGON_ARMS = ("polygons",), ("polygons", "allocator"), ("augment", "image_cache", "polygons", "allocator")
CASES = {  # the labels, the task, the size and our arms
    "detection with polygons": ("segment", "detect", 640, _POLYGON_ARMS),
    "segmentation": ("segment", "segment", 640, _POLYGON_ARMS),
    "classification": ("classify", "classify", 224, (("classification",), ("classification", "allocator"))),
}


def seconds_here(images, imgsz, task, names):
    from yolotune.training.appliers.process import _keep_freed_memory

    if "allocator" in names:
        _keep_freed_memory(True)
    seconds = loading.host_seconds(images, names, imgsz, task=task, cache="image_cache" not in names and "ram")
    return seconds + (loading.launching_seconds(images) if "augment" in names else 0)


def seconds_apart(*args):
    """Measure in a process of its own, as the allocator cannot be put back."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        return process.submit(seconds_here, *args).result()


def main():
    parser = jobs.parser(__doc__)
    parser.add_argument("--rounds", type=int, default=2)
    given = parser.parse_args()
    os.environ.update(real.environment(given.work), YOLO_VERBOSE="false")
    import yolotune.training.accelerations.augment  # noqa: F401 (once, for all the forks)

    for name, (labels, task, imgsz, arms) in CASES.items():
        data = tasks.dataset(given.coco, given.work, labels, 384)
        images = data / "train" if task == "classify" else data.parent / "images" / "train"
        timed = take_turns([(), *arms], given.rounds, functools.partial(seconds_apart, images, imgsz, task))
        for names, each in timed.items():
            share = fmean(each) / fmean(timed[()])
            print(f"{name}, {' + '.join(names) or 'plain'}: {1000 * fmean(each):.2f} ms, {share:.2f}", flush=True)


if __name__ == "__main__":
    main()

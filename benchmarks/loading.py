"""The host's CPU time for one training image, and how near `augment` comes to OpenCV's pixels.

The time is that of a real loader's worker and of the trainer's process together, once every image has been seen. The
device's own work is left out. Launching it is put in, as the time to render the same batches at 32 px.
"""

import os
import shutil
import time
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace

import psutil

from benchmarks import jobs, real
from benchmarks.turns import take_turns

ARMS = [(), ("image_cache",), ("augment",), ("augment", "image_cache")]
BATCH, COPIES = 16, 4  # of coco128, so that most images are not in the mosaic buffer


def copies_of(coco, folder):
    for kind in ("images", "labels"):
        for number in range(COPIES):
            shutil.copytree(next((coco / kind).glob("train*")), folder / kind / str(number), dirs_exist_ok=True)
    return folder / "images"


def loader_of(images, names, imgsz, workers, **args):
    import torch
    from ultralytics.cfg import get_cfg
    from ultralytics.data import ClassificationDataset, build_dataloader, build_yolo_dataset

    from yolotune import knobs
    from yolotune.training.accelerations.augment import Augment
    from yolotune.training.compat import decoding
    from yolotune.training.trainer import load_class

    facts = {"names": dict(enumerate(map(str, range(80)))), "nc": 80, "channels": 3}
    args = get_cfg(overrides={"imgsz": imgsz} | args)
    if args.task == "classify":
        dataset = ClassificationDataset(images, args, augment=True)
    else:
        dataset = build_yolo_dataset(args, str(images), BATCH, facts)
    for name in knobs.ACCELERATIONS.keys() & names:
        load_class(knobs.ACCELERATIONS[name].code).attach(dataset, "train").turn(True)
    if loading := decoding.loading_of(dataset):
        loading.fill(1.0)
    return build_dataloader(dataset, BATCH, workers), Augment(SimpleNamespace(device=torch.device("cpu")))


def host_seconds(images, names, imgsz, **args):
    from yolotune.training.compat import loaders

    def spent():
        return time.process_time() + sum(sum(psutil.Process(w.pid).cpu_times()[:2]) for w in loaders.workers(loader))

    loader, _ = loader_of(images, names, imgsz, 1, **args)
    for _ in loader:
        pass
    start = spent()
    for batch in (batch for _ in range(2) for batch in loader):
        if "augment" in names:
            batch["img"].of_the_pack()
    seconds = (spent() - start) / 2 / len(loader.dataset)
    loaders.close(loader)
    return seconds


def launching_seconds(images):
    loader, device = loader_of(images, ("augment",), 32, 0)
    batches = [batch["img"] for batch, _ in zip(loader, range(8), strict=False)]
    start = time.process_time()
    for batch in 5 * batches:
        device._rendered(batch)
    return (time.process_time() - start) / 5 / len(batches) / BATCH


def pixels(images, imgsz):
    import cv2

    from yolotune.training.accelerations.checks import compare

    loader, device = loader_of(images, ("augment",), imgsz, 0)
    batches = [batch["img"] for batch, _ in zip(loader, range(8), strict=False)]
    check = compare.pixels([device._rendered(each) for each in batches], [each.plain for each in batches])
    return f"OpenCV {cv2.__version__}, {len(batches) * BATCH} images: {check.reason} Off by more: {check.deviation:.2g}"


def main():
    parser = jobs.parser(__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--imgsz", type=int, default=640)
    given = parser.parse_args()
    os.environ.update(real.environment(given.work), YOLO_VERBOSE="false")
    images = copies_of(Path(given.coco), given.work.absolute() / "loading")
    print(pixels(images, given.imgsz), flush=True)
    if not given.rounds:
        return
    launching = launching_seconds(images)
    seconds = take_turns(
        ARMS, given.rounds, lambda names: host_seconds(images, names, given.imgsz) + launching * ("augment" in names)
    )
    print(f"Launching: {1000 * launching:.2f} ms an image")
    for names, each in seconds.items():
        ratios = [ours / plain for ours, plain in zip(each, seconds[()], strict=True)]
        shown = ", ".join(f"{ratio:.3f}" for ratio in ratios)
        print(f"{' + '.join(names) or 'plain'}: {1000 * fmean(each):.2f} ms, {fmean(ratios):.3f} of plain ({shown})")


if __name__ == "__main__":
    main()

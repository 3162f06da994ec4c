"""The encodings that a staged copy could use, staging's use of cores and memory, and what a warm page cache saves."""

import os
import shutil
import subprocess
import time
from statistics import fmean

import cv2
import psutil

from benchmarks import jobs, real, scale

FULL_COLOUR = [cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444]
ENCODINGS = {
    "JPEG 95, 4:4:4": (".jpg", [cv2.IMWRITE_JPEG_QUALITY, 95, *FULL_COLOUR]),
    "JPEG 95, 4:2:0": (".jpg", [cv2.IMWRITE_JPEG_QUALITY, 95]),
    "JPEG 100, 4:4:4": (".jpg", [cv2.IMWRITE_JPEG_QUALITY, 100, *FULL_COLOUR]),
    "PNG": (".png", []),
    "WebP, lossless": (".webp", [cv2.IMWRITE_WEBP_QUALITY, 101]),
    "BMP": (".bmp", []),
}


def encodings(files):
    cv2.setNumThreads(0)
    images = [cv2.resize(cv2.imread(str(file)), (320, 240), interpolation=cv2.INTER_LINEAR) for file in files]
    for name, (suffix, options) in ENCODINGS.items():
        encoded = [cv2.imencode(suffix, image, options)[1] for image in images]
        start = time.perf_counter()
        decoded = [cv2.imdecode(content, cv2.IMREAD_COLOR) for content in encoded * 5]
        seconds, psnr = (time.perf_counter() - start) / len(decoded), fmean(map(cv2.PSNR, images, decoded))
        quality = "lossless" if psnr > 99 else f"{psnr:.1f} dB"
        print(f"{name}: {fmean(map(len, encoded)) / 1024:.0f} KiB, decodes in {1000 * seconds:.2f} ms, {quality}")


def page_cache(files):
    def read_all():
        start = time.perf_counter()
        for file in files:
            file.read_bytes()
        return 1000 * (time.perf_counter() - start) / len(files)

    for file in files:
        with file.open("rb") as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    print(f"reading a photo: {read_all():.2f} ms cold, {read_all():.2f} ms warm")


def staging(data, imgsz, work):
    out, start, peak = work / "staged-benchmark", time.monotonic(), 0
    shutil.rmtree(out, ignore_errors=True)
    run = psutil.Popen([*real.YOLOTUNE, "stage", data, "--imgsz", str(imgsz), "--out", out], stderr=subprocess.DEVNULL)
    while run.status() != psutil.STATUS_ZOMBIE:
        peak = max(peak, run.memory_info().rss)
        time.sleep(0.1)
    print(
        f"  {sum(run.cpu_times()[:2]) / (time.monotonic() - start):.2f} cores busy, peak {peak >> 20} MiB", flush=True
    )
    run.wait()


if __name__ == "__main__":
    given = jobs.parser(__doc__).parse_args()
    photos = jobs.photos(given.coco, given.work)
    some = sorted((photos.parent / "images" / "train").glob("*.jpg"))[:32]
    encodings(some)
    page_cache(some)
    staging(photos, 320, given.work)
    for count in (2_000, 20_000):
        staging(scale.linked(given.work.absolute(), count), 160, given.work)

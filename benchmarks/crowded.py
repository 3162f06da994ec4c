"""An untimed `yolotune train` against plain Ultralytics, alone and beside a second training."""

import subprocess
from dataclasses import replace
from statistics import geometric_mean

from benchmarks import jobs, real


def compare(job, work, label):
    sides = {"plain": real.plain(job), "ours": [*real.YOLOTUNE, *real.plain(job)[1:]]}
    runs = real.train_in_turns(sides, work, rounds=2, epochs=job.epochs)
    ratio = 1 / geometric_mean(real.speedups(runs["plain"], runs["ours"]))
    print(f"{label}, at {job.imgsz} px: an epoch takes {ratio:.2f} times as long as plain Ultralytics'")


def main():
    given = jobs.parser(__doc__).parse_args()
    usual = replace(jobs.reference("coco", given.coco, given.work).job, epochs=3)
    job = replace(usual, imgsz=96, epochs=8)  # the second epoch still has costs that come once
    compare(job, given.work, "Alone")
    words = real.in_new_folder(real.plain(replace(job, epochs=9999)), real.run_folder(given.work, "second"))
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([*words, "patience=0"], env=real.environment(given.work), **quiet) as second:
        try:
            for each in (job, usual):
                compare(each, given.work, "Beside a second training")
        finally:
            second.kill()


if __name__ == "__main__":
    main()

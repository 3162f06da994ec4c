"""What keeping a run's state costs in an epoch of coco: the trainer's wait, and the CPU time of the writing thread.

Both are timed directly, since they are smaller than the noise between two runs.
"""

import os
import sys
import time
from collections import defaultdict
from statistics import median

from benchmarks import jobs, real

EPOCHS = 6


def timed(owner, name, clock, seconds):
    plain = getattr(owner, name)

    def watched(*args, **options):
        start, result = clock(), plain(*args, **options)
        seconds[name].append(clock() - start)
        return result

    setattr(owner, name, watched)


def main():
    given = jobs.parser(__doc__).parse_args()
    os.environ.update(real.environment(given.work))
    from yolotune.cli.app import main as yolotune
    from yolotune.training.run.keeping import keeper, state_file

    seconds, folder = defaultdict(list), real.run_folder(given.work, "keeping") / "run"
    for name in ("_gather", "_state", "_write"):
        timed(keeper.Keeper, name, time.perf_counter, seconds)
    timed(state_file, "write", time.thread_time, seconds)
    words = [*real.plain(jobs.reference("coco", given.coco, given.work).job), f"epochs={EPOCHS}", "resume=auto"]
    sys.argv[:] = real.in_new_folder(words, folder)
    try:
        yolotune()
    finally:
        epoch, writing = state_file.read(folder).seconds / EPOCHS, median(seconds.pop("write"))
        waiting = sum(map(median, seconds.values()))
        print(
            f"An epoch of {epoch:.1f} s: the trainer waits {waiting / epoch:.1%}, writing takes {writing / epoch:.1%}"
        )


if __name__ == "__main__":
    main()

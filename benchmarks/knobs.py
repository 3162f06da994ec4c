"""Each runtime change against the same tuned settings without it, in alternating rounds of trials on the coco job.

Threads, ranks, channels-last and the glibc allocator are in the recorded grids: `--shares` reads those.
"""

import contextlib
import ctypes.util
import os
from dataclasses import replace
from statistics import geometric_mean
from unittest import mock

from benchmarks import grids, jobs
from benchmarks.turns import take_turns
from yolotune.api.start.prepare import prepare
from yolotune.domain.options import Options
from yolotune.domain.settings import Settings
from yolotune.domain.trial import Request
from yolotune.probe import probe_machine
from yolotune.store.scratch import scratch_folder
from yolotune.tuning.measure.children import Children
from yolotune.tuning.measure.supervisor import Supervisor, child_task
from yolotune.tuning.search.confirm import interval

ONE = Settings(threads=2, channels_last=True, allocator="glibc")
TWO = replace(ONE, ranks=2, threads=1)
# Name: what it is compared with, the settings, a trainer, and a library to preload.
ARMS = {
    "one rank": (None, ONE, None, None),
    "two ranks": ("one rank", TWO, None, None),
    "two ranks pinned to cores": ("two ranks", replace(TWO, pin=True), None, None),
    "a loader worker beside both threads": ("one rank", replace(ONE, workers=1), None, None),
    "prefetch 1, no validation workers": (
        "a loader worker beside both threads",
        replace(ONE, workers=1, prefetch=1, val_workers=0),
        None,
        None,
    ),
    "validation at the training batch": ("one rank", replace(ONE, val_batch=16), None, None),
    "fused optimizer step": ("one rank", ONE, "FusedStep", None),
    "two OpenCV threads": ("one rank", ONE, "OpenCvThreads", None),
    "tcmalloc in place of tuned glibc": ("one rank", replace(ONE, allocator="default"), None, "tcmalloc_minimal"),
    "jemalloc in place of tuned glibc": ("one rank", replace(ONE, allocator="default"), None, "jemalloc"),
}


def shares(name):
    """For each change, the geometric mean speed-up over all pairs of the grid that differ in it alone."""
    epochs = {
        s: geometric_mean(t.epoch_seconds for t in trials) for s, trials in grids.load(name).by_settings().items()
    }
    changes = [
        {"threads": 2},
        {"ranks": 2, "threads": 1},
        {"channels_last": True},
        {"allocator": "glibc"},
        {"amp": "bf16"},
        {"batch": 32},
        {"staged": True},
        {"cache": "ram"},
    ]
    for change in changes:
        starts = [s for s in epochs if all(getattr(s, key) == getattr(Settings, key) for key in change)]
        if ratios := [epochs[s] / epochs[replace(s, **change)] for s in starts if replace(s, **change) in epochs]:
            print(
                f"{name}: {change}: "
                f"{geometric_mean(ratios):.2f}× ({min(ratios):.2f} to {max(ratios):.2f} over {len(ratios)} pairs)"
            )


def measure_arms(job, rounds):
    context, sample = prepare(job, probe_machine())
    arms = {name: arm for name, arm in ARMS.items() if not arm[3] or ctypes.util.find_library(arm[3])}
    hosts = {}

    def epoch_seconds(name):
        _, settings, trainer, library = arms[name]
        own = replace(context, job=replace(context.job, trainer=trainer and f"benchmarks.variants:{trainer}"))
        with scratch_folder() as scratch:
            supervisor = Supervisor(own, sample, job.model, Options(), hosts[library], scratch, scratch)
            return supervisor.measure(Request(settings, False)).epoch_seconds

    with contextlib.ExitStack() as stack:
        for library in {arm[3] for arm in arms.values()}:
            with mock.patch.dict(os.environ, {"LD_PRELOAD": ctypes.util.find_library(library)} if library else {}):
                hosts[library] = stack.enter_context(
                    contextlib.closing(Children(stack.enter_context(scratch_folder())))
                )
            child_task(
                hosts[library], context.machine, "survey", {"job": job, "weights": {"model": job.model}}
            )  # so that no import runs beside a trial
        epochs = take_turns(arms, rounds, epoch_seconds)
    for name, (against, *_) in arms.items():
        if against:
            ratios = [a / b for a, b in zip(epochs[against], epochs[name], strict=True)]
            print(
                "{}: {:.2f}× ({:.2f} to {:.2f})".format(name, *interval([[ratio] for ratio in ratios])),
                f"against {against}",
            )


if __name__ == "__main__":
    parser = jobs.parser(__doc__)
    parser.add_argument("--rounds", type=int, default=3, choices=range(3, 7))
    parser.add_argument("--shares", action="store_true")
    given = parser.parse_args()
    if given.shares:
        for recorded in ("coco", "photos"):
            shares(recorded)
    else:
        measure_arms(jobs.reference("coco", given.coco, given.work).job, given.rounds)

"""How soon a default sweep has a confirmed plan: on coco against an earlier release, and on a simulated H200."""

import time
from pathlib import Path
from statistics import fmean

from benchmarks import jobs, real
from yolotune.store.results import read_result


def timed_sweep(job, work, name, *options, env=None):
    start = time.monotonic()
    config = real.sweep(job, work, name, *options, env=env)
    seconds, result = time.monotonic() - start, read_result(config.with_suffix(".json"))
    settings, plan = {trial.requested for trial in result.trials if trial.timed}, result.plan
    print(f"{name}: {seconds:.0f} s, {len(settings)} settings, {plan.verdict} at {plan.speedup:.2f}×: {plan.settings}")
    return seconds, config.with_suffix(".plan.yaml")


def against_a_release(job, work, released, rounds):
    """Each side then trains its own plan."""
    sides, seconds, epochs = {"released": {"PYTHONPATH": str(released.absolute())}, "this": {}}, {}, {}
    for number in range(rounds):
        order, plans = list(sides)[:: -1 if number % 2 else 1], {}
        for name in order:
            took, plans[name] = timed_sweep(job, work, name, env=sides[name])
            seconds.setdefault(name, []).append(took)
        for name in order:
            command = [*real.YOLOTUNE, "train", plans[name], "epochs=6", "close_mosaic=0"]
            run = real.train(command, work, name, sides[name])
            for leftover in Path(job.data).parent.rglob("*.npy"):  # of cache=disk: every later run would read them
                leftover.unlink()
            epochs.setdefault(name, []).append(run.epoch_seconds)
    for label, measured in (("A sweep", seconds), ("Its plan's epoch", epochs)):
        each = "; ".join(f"{name} {', '.join(f'{s:.2f}' for s in values)} s" for name, values in measured.items())
        print(f"{label} takes {fmean(measured['this']) / fmean(measured['released']):.2f} times as long ({each})")


def main():
    parser = jobs.parser(__doc__)
    parser.add_argument("name", choices=["coco", "paced-h200"])
    parser.add_argument("--released", type=Path, help="for coco: a folder that holds that release's `yolotune` package")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--spawn", action="store_true", help="for paced-h200: with 8 spawned workers")
    given = parser.parse_args()
    job = jobs.reference(given.name, given.coco, given.work).job
    if given.name == "coco":
        against_a_release(job, given.work, given.released or parser.error("coco needs --released"), given.rounds)
        return
    options = ["--ranks", "1", *["--workers", "8"] * given.spawn]  # a second rank would simulate a second GPU
    for _ in range(given.rounds):
        timed_sweep(
            job, given.work, given.name, *options, env={"YOLOTUNE_START_METHOD": "spawn"} if given.spawn else {}
        )


if __name__ == "__main__":
    main()

"""How soon a default sweep has a confirmed plan: on coco against an earlier release, and on a simulated H200."""

import time
from pathlib import Path
from statistics import fmean

from benchmarks import jobs, real
from benchmarks.turns import take_turns
from yolotune.store.results import read_result


def timed_sweep(job, work, name, *options, env=None):
    start = time.monotonic()
    config = real.sweep(job, work, name, *options, env=env)
    seconds, result = time.monotonic() - start, read_result(config.with_suffix(".json"))
    settings, plan = {trial.requested for trial in result.trials if trial.timed}, result.plan
    print(f"{name}: {seconds:.0f} s, {len(settings)} settings, {plan.verdict} at {plan.speedup:.2f}×: {plan.settings}")
    return seconds, real.with_plan_of(config)


def against_a_release(job, work, released, rounds):
    """Sweep with each version in turns, and then train each one's last plan."""
    envs = {"released": {"PYTHONPATH": str(released.absolute())}, "this": {}}
    sweeps = take_turns(envs, rounds, lambda name: timed_sweep(job, work, name, env=envs[name]))
    runs = real.train_in_turns({name: each[-1][1] for name, each in sweeps.items()}, work, rounds, 6, envs)
    seconds = {name: [took for took, _ in each] for name, each in sweeps.items()}
    epochs = {name: [run.epoch_seconds for run in each] for name, each in runs.items()}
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

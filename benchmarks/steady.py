"""On simulated devices: a trial's rate against a long real run's, and a sweep's pick against the full grid's best."""

import subprocess
from statistics import fmean

from benchmarks import grids, jobs, real
from benchmarks.turns import take_turns
from yolotune.api.start.trials import set_up_trials
from yolotune.domain.options import Options
from yolotune.domain.settings import Settings
from yolotune.domain.trial import Request
from yolotune.report.progress import Progress
from yolotune.tuning.search.stages import Search

CASES = [
    ("paced-loader", Settings(workers=2, batch=8)),
    ("paced-oom", Settings(workers=2, batch=4)),
    ("paced-balanced", Settings(workers=1, batch=16, staged=True)),
    ("paced-device", Settings(workers=2, batch=8, staged=True)),
]


def long_run(job, settings, work, seconds):
    """Images/s of `yolotune train` over steps 2 to 12, and over the last two thirds of the run."""
    command = [
        *real.write_plan(work / "steady.yaml", job, settings),
        f"project={work.absolute() / 'runs'}",
        "plots=False",
    ]
    env, ends = real.environment(work) | {"PACED_STEP_TIMES": "1"}, []
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as run:
        for line in run.stdout:
            ends += [float(line.split()[-1])] if line.startswith("step ended") else []
            if len(ends) > 12 and ends[-1] - ends[0] > seconds:
                run.terminate()
                break
        run.stdout.read()
    late = ends[len(ends) // 3 :]
    return 10 * settings.batch / (ends[11] - ends[1]), (len(late) - 1) * settings.batch / (late[-1] - late[0])


def compare(name, settings, given):
    reference = jobs.reference(name, given.coco, given.work)
    with set_up_trials(reference.job, Options(), Progress()) as setup:
        sides = {
            "trial": lambda: setup.supervisor.measure(Request(settings, False)).images_per_second,
            "run": lambda: long_run(reference.job, settings, given.work, given.seconds),
        }
        trials, runs = take_turns(sides, given.rounds, lambda side: sides[side]()).values()
        options = Options(candidates=reference.grid, try_listed=False, max_pairs=0)
        outcome = Search(setup.context, options, setup.supervisor.measure).run()
    naive, steady = (fmean(rates) for rates in zip(*runs, strict=True))
    each = ", ".join(f"{trial / run[1]:.2f}" for trial, run in zip(trials, runs, strict=True))
    print(
        f"{name} (simulated), {settings}: steady {steady:.1f} images/s; "
        f"trial {fmean(trials) / steady:.2f}× ({each}); naive {naive / steady:.2f}×"
    )
    seconds, base, plan = grids.load(name).seconds(), outcome.baseline, outcome.plan
    print(
        f"  baseline: {base.limit or base.status}; pick: {plan.settings}, limited by the {plan.limit}, waiting "
        f"{plan.wait_share:.1%}, at {min(seconds.values()) / seconds[plan.settings]:.1%} of the grid's best",
        flush=True,
    )


def main():
    parser = jobs.parser(__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=20)
    given = parser.parse_args()
    for name, settings in CASES:
        compare(name, settings, given)


if __name__ == "__main__":
    main()

"""Ten settings, each timed as screening does it and in a fresh process, one right after the other."""

from itertools import pairwise
from statistics import fmean, geometric_mean

from benchmarks import jobs
from benchmarks.turns import in_order
from yolotune import knobs
from yolotune.api.start.trials import set_up_trials
from yolotune.domain.options import Options
from yolotune.domain.settings import Settings
from yolotune.domain.trial import WARM, Request
from yolotune.report.progress import Progress

# Each changes the one before it. The first only starts the warm process.
CHANGES = {
    "coco": [
        {},
        {"threads": 2},
        {"channels_last": True},
        {"cache": "ram"},
        {"batch": 8},
        {"workers": 1},
        {"cache": "none"},
        {"workers": 0, "batch": 32},
        {"batch": 16, "channels_last": None, "cache": "ram"},
        {"threads": None, "channels_last": True},
        {"workers": 1},
    ],
    "paced-balanced": [
        {},
        {"workers": 1},
        {"workers": 2},
        {"staged": True},
        {"batch": 8},
        {"workers": 1},
        {"batch": 32},
        {"workers": 0},
        {"staged": False, "cache": "ram"},
        {"workers": 1, "batch": 16},
        {"workers": 2, "cache": "none", "staged": True, "batch": 32},
    ],
}


def one_round(job, changes, fresh_first):
    """Yields each setting's warm and fresh trial."""
    with set_up_trials(job, Options(), Progress()) as setup:
        settings = Settings()
        for index, change in enumerate(changes):
            settings, trials = settings.but(**change), {}
            for process in in_order((WARM, None), index + fresh_first) if index else (WARM,):
                request = Request(settings, knobs.is_stock(setup.context, settings), process=process)
                trials[process] = trial = setup.supervisor.measure(request)
                assert trial.ok, trial.message
            if index:
                yield trials[WARM], trials[None]


def main():
    parser = jobs.parser(__doc__)
    parser.add_argument("names", nargs="*", default=list(CHANGES))
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    for name in given.names:
        job, pairs = jobs.reference(name, given.coco, given.work).job, {}
        for number in range(given.rounds):
            for warm, fresh in one_round(job, CHANGES[name], number % 2):
                pairs.setdefault(warm.requested, []).append((warm, fresh))
                print(
                    f"{warm.requested}: {warm.images_per_second:.1f} warm ({warm.rebuilt}; "
                    f"{', '.join(warm.timed_apart) or 'whole'}), {fresh.images_per_second:.1f} fresh",
                    flush=True,
                )
        ratios = [geometric_mean(f.epoch_seconds / w.epoch_seconds for w, f in each) for each in pairs.values()]
        seconds = [fmean(pair[side].wall_seconds for each in pairs.values() for pair in each) for side in (0, 1)]
        print(
            f"{name}: warm ÷ fresh is {geometric_mean(ratios):.3f}, and a setting is off by "
            f"{fmean(abs(ratio - 1) for ratio in ratios):.1%} on average ({' '.join(f'{r:.2f}' for r in ratios)}). "
            f"A trial takes {seconds[0]:.1f} s warm and {seconds[1]:.1f} s fresh."
        )
        again = [a[1].epoch_seconds / b[1].epoch_seconds for each in pairs.values() for a, b in pairwise(each)]
        if again:
            print(f"A fresh trial is off its own next round by {fmean(abs(r - 1) for r in again):.1%} on average.")


if __name__ == "__main__":
    main()

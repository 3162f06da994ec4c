"""Records full grids with repeats, for the yardstick to replay."""

import dataclasses
import json
import random
from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean, geometric_mean

from benchmarks import jobs
from benchmarks.synthetic import lengthening
from benchmarks.turns import in_order
from yolotune import knobs
from yolotune.api.start.trials import set_up_trials
from yolotune.domain import records
from yolotune.domain.job import Context
from yolotune.domain.machine import Software, Storage
from yolotune.domain.options import Options
from yolotune.domain.trial import Request, Trial
from yolotune.knobs.batch import SMALLEST_BATCH
from yolotune.knobs.costs import rules
from yolotune.report.progress import Progress
from yolotune.tuning.predict import footprint
from yolotune.tuning.search.space import Space, baseline_settings

FOLDER = jobs.HERE / "grids"
GRID_SHARE = 0.15
REPEATS = 2
_KNOBS_ALONE = {"accelerations": ((),)}  # the bundle would double every grid
CLOSE = 1.2  # a leader takes at most this many times as long as the best


@dataclass(frozen=True)
class Grid:
    context: Context
    values: dict
    trials: tuple[Trial, ...]

    @property
    def lists(self):
        return {name: tuple(values) for name, values in self.values.items()} | _KNOBS_ALONE

    def by_settings(self):
        grouped = defaultdict(list)
        for trial in self.trials:
            grouped[trial.requested].append(trial)
        return grouped

    def seconds(self):
        """The whole job's time under each setting that ran."""
        epochs = self.context.job.epochs
        ran = {s: trials for s, trials in self.by_settings().items() if all(trial.ok for trial in trials)}
        return {s: geometric_mean(trial.job_seconds(epochs) for trial in trials) for s, trials in ran.items()}


def every_setting(context, lists):
    space = Space(context, Options(candidates=lists), stock=False)
    found = [space.enter(baseline_settings(context))]
    for name in sorted(knobs.BY_NAME, key=lambda name: name != "ranks"):  # the ranks bring threads and batch along
        moved = (space.move(settings, name, value) for settings in found for value in space.values(name, settings))
        found = list(dict.fromkeys(moved)) or found
    sound = [s for s in found if space.allows(s) and s.rank_batch >= SMALLEST_BATCH]
    return list(dict.fromkeys([baseline_settings(context), *sound]))


def rule_of_thumb(context, largest_batch):
    """Workers at 3/4 of the cores, the largest batch that fits, a RAM cache and AMP, as Ultralytics runs them."""
    wanted = dataclasses.replace(baseline_settings(context), batch=largest_batch, cache="ram")
    workers = min(3 * context.machine.cpu.usable // 4, rules.stock_workers(context, wanted))
    return dataclasses.replace(
        wanted, workers=workers, cache="none" if footprint.cache_declined(context, wanted) else "ram"
    )


class Replay:
    """A recorded grid as a machine: each request draws one of the setting's recorded trials, a fresh process's."""

    def __init__(self, grid, seed):
        self.context, self.lists, self.seconds = grid.context, grid.lists, grid.seconds()
        self._recorded, self._seed = grid.by_settings(), seed
        self.again()
        self.settings = every_setting(grid.context, grid.lists)
        self.budget = GRID_SHARE * sum(t.wall_seconds for trials in self._recorded.values() for t in trials[:REPEATS])

    def again(self):
        self._rng = random.Random(self._seed)

    def truth(self, settings):
        return self.seconds.get(settings)

    def measure(self, request):
        if request.settings not in self._recorded:  # it costs a trial's time, and tells nothing
            seconds = fmean(trials[0].wall_seconds for trials in self._recorded.values())
            return Trial(request.settings, "budget", seconds, request.purpose)
        trial = self._rng.choice(self._recorded[request.settings])
        return dataclasses.replace(
            trial, purpose=request.purpose, wall_seconds=trial.wall_seconds + lengthening(request)
        )


def save(name, context, values, trials):
    """Paths of the recording machine are left out."""
    job = dataclasses.replace(context.job, data="data.yaml", model=context.job.model.rpartition("/")[2])
    versions = {key: getattr(context.software, key) for key in ("python", "torch", "ultralytics", "features")}
    disk = Storage(kind=context.storage.kind, free_bytes=context.storage.free_bytes)
    dataset = dataclasses.replace(context.data, root="", train=(), val=())
    context = Context(context.machine, job, dataset, context.parameters, Software(**versions), disk, disk)
    lines = [
        {"context": context, "values": values},
        *(dataclasses.replace(t, log=None, effective=None) for t in trials),
    ]
    rounded = (
        json.loads(json.dumps(records.plain(line)), parse_float=lambda x: float(f"{float(x):.4g}")) for line in lines
    )
    (FOLDER / name).parent.mkdir(parents=True, exist_ok=True)
    (FOLDER / f"{name}.jsonl").write_text("".join(json.dumps(line, separators=(",", ":")) + "\n" for line in rounded))


def load(name):
    head, *trials = map(json.loads, (FOLDER / f"{name}.jsonl").read_text().splitlines())
    return records.load(Grid, head | {"trials": trials})


def _rounds(name, setup, grid, count):
    for repeat in range(count):
        for settings in in_order(grid, repeat):
            trial = setup.supervisor.measure(
                Request(settings, knobs.is_stock(setup.context, settings), "screen", repeat)
            )
            rate = f"{trial.images_per_second or 0:.1f} images/s in {trial.wall_seconds:.0f} s"
            print(name, settings, trial.status, rate, flush=True)
            yield trial


def record(name, reference, leader_rounds):
    """The best of many settings timed twice is mostly the luckiest, so the leaders are timed again."""
    with set_up_trials(reference.job, Options(), Progress()) as setup:
        grid = every_setting(setup.context, reference.grid | _KNOBS_ALONE)
        grid += [rule_of_thumb(setup.context, batch) for batch in reference.grid["batch"]]
        grid = list(dict.fromkeys(grid))
        random.Random(0).shuffle(grid)
        trials = tuple(_rounds(name, setup, grid, REPEATS))
        seconds = Grid(setup.context, reference.grid, trials).seconds()
        leaders = sorted((s for s in seconds if seconds[s] < CLOSE * min(seconds.values())), key=grid.index)
        save(name, setup.context, reference.grid, (*trials, *_rounds(name, setup, leaders, leader_rounds)))


if __name__ == "__main__":
    parser = jobs.parser(__doc__)
    parser.add_argument("names", nargs="*", default=["coco", "photos", *jobs.OTHERS, *jobs.PACED])
    parser.add_argument("--leader-rounds", type=int, default=4)
    given = parser.parse_args()
    for chosen in given.names:
        record(chosen, jobs.reference(chosen, given.coco, given.work), given.leader_rounds)

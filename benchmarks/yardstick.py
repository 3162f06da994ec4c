"""Scores ways of choosing settings, on the recorded grids and on simulated machines. Nothing here is timed."""

import argparse
import functools
import random
import warnings
from statistics import fmean

import numpy
import optuna

from benchmarks import grids
from benchmarks.grids import Replay
from benchmarks.synthetic import Synthetic
from yolotune import knobs
from yolotune.advice.recommend import recommendation
from yolotune.domain.errors import YolotuneError
from yolotune.domain.options import Options
from yolotune.domain.trial import WARM, Request
from yolotune.domain.units import GIB
from yolotune.tuning.search.space import baseline_settings
from yolotune.tuning.search.stages import Search


class OutOfTime(KeyboardInterrupt):
    """Stops a sweep as Ctrl-C does, which makes it name its pick so far."""


class Simulation:
    """Its grid would take hours to run, so every method gets the default budget instead."""

    def __init__(self, seed):
        self.seed = seed
        self.again()
        self.context, self.budget = self.machine.context, Options.budget
        self.lists = {"compile": (False,), "val_batch": (None,), "tf32": (False,), "cudnn_benchmark": (False,)}
        if self.context.machine.shm.free_bytes > GIB:  # these only save shared memory, and would triple the grid twice
            self.lists |= {"prefetch": (None,), "val_workers": (None,)}
        self.settings = grids.every_setting(self.context, self.lists)
        # The best must leave the headroom. A pick need only fit, and need not be on the grid.
        self.seconds = {s: self.truth(s) for s in self.settings if self.machine.fits(s, Options.headroom)}

    def again(self):
        """The same machine, with no process alive."""
        self.machine = Synthetic(self.seed)
        self.measure = self.machine.measure

    def truth(self, settings):
        runs = settings and self.machine.fits(settings)
        return self.machine.trial(settings).job_seconds(self.context.job.epochs) if runs else None


def _nearest(world, wanted):
    return min([*world.seconds, *world.settings], key=lambda s: len(s.differences(wanted)))


def defaults(world, seed):
    return baseline_settings(world.context)


def rule_of_thumb(world, seed):
    return _nearest(world, grids.rule_of_thumb(world.context, max(s.batch for s in world.seconds)))


def autobatch(world, seed):
    """`batch=-1` with default workers fills 60% of one GPU, whatever the effective batch. Elsewhere: the defaults."""
    settings = baseline_settings(world.context)
    if settings.kind != "cuda" or settings.ranks > 1:
        return settings
    sizes = (settings.but(batch=batch) for batch in range(1024, 0, -1))
    return next((s for s in sizes if world.machine.memory.shares(s)["gpu_oom"] <= 0.6), settings)


def recommend(world, seed):
    try:
        return _nearest(world, recommendation(world.context).settings)
    except YolotuneError:
        return None


class _Seen:
    """What a blind search knows: its own timings, and nothing once the budget is spent.

    It has the same warm processes as a sweep, and is told for free what would not fit the whole job.
    """

    def __init__(self, world):
        self.world, self.spent, self.seconds = world, 0.0, {}

    def run(self, settings):
        trial = self.world.measure(Request(settings, False, process=WARM))
        self.spent += trial.wall_seconds
        if self.spent > self.world.budget or not trial.ok or not self.world.truth(settings):
            return None
        self.seconds.setdefault(settings, []).append(trial.job_seconds(self.world.context.job.epochs))
        return self.seconds[settings][-1]

    def best(self):
        return min(self.seconds, key=lambda s: fmean(self.seconds[s]), default=baseline_settings(self.world.context))


def random_search(world, seed):
    seen = _Seen(world)
    for settings in random.Random(seed).sample(world.settings, len(world.settings)):
        if seen.spent < world.budget:
            seen.run(settings)
    return seen.best()


def tpe(world, seed, random_trials, multivariate, informed):
    """`informed` starts it from the defaults and the rule of thumb. Counts are searched in their order."""
    sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=random_trials, multivariate=multivariate)
    seen, study = _Seen(world), optuna.create_study(sampler=sampler)
    axes = {name: list(dict.fromkeys(s.get(name) for s in world.settings)) for name in knobs.BY_NAME}
    axes = {name: values for name, values in axes.items() if len(values) > 1}
    counts = {name: sorted(values) for name, values in axes.items() if all(type(value) is int for value in values)}
    axes |= counts
    places = numpy.array([[values.index(s.get(name)) for name, values in axes.items()] for s in world.settings])
    for first in (defaults(world, seed), rule_of_thumb(world, seed)) if informed else ():
        study.enqueue_trial({name: values.index(first.get(name)) for name, values in axes.items()})
    while seen.spent < world.budget:
        trial = study.ask()
        wanted = [
            trial.suggest_int(name, 0, len(values) - 1)
            if name in counts
            else trial.suggest_categorical(name, range(len(values)))
            for name, values in axes.items()
        ]
        away = numpy.abs(places - wanted)
        study.tell(trial, seen.run(world.settings[((away > 0) + away / 100).sum(axis=1).argmin()]) or 1e12)
    return seen.best()


TPES = [
    functools.partial(tpe, random_trials=count, multivariate=multivariate, informed=informed)
    for count, multivariate, informed in ((2, False, False), (2, True, True), (3, True, False), (10, True, True))
]


def _sweep(world, cut):
    spent = 0.0

    def measure(request):
        nonlocal spent
        spent += (trial := world.measure(request)).wall_seconds
        if spent > cut:
            raise OutOfTime
        return trial

    outcome = Search(world.context, Options(candidates=world.lists, try_listed=False), measure).run()
    return outcome.plan.settings if outcome.plan else baseline_settings(world.context)


def sweep(world, seed):
    return _sweep(world, world.budget if isinstance(world, Replay) else float("inf"))


def whole_sweep(world, seed):
    return _sweep(world, float("inf"))


def _scores(worlds, columns):
    """The share of the best setting's speed that a method's pick reaches. A pick that fails scores 0.

    A column of several methods shows the one that did best on these very worlds.
    """
    scores = {method: [] for methods in columns for method in methods}
    for seed, world in enumerate(worlds):
        for method, values in scores.items():
            world.again()
            seconds = world.truth(method(world, seed))
            values.append(min(1.0, min(world.seconds.values()) / seconds) if seconds else 0.0)
    return " | ".join(f"{max(fmean(scores[method]) for method in methods):.1%}" for methods in columns)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument(
        "--machines", type=int, nargs=2, default=[1000, 1020], help="seeds below 100 were used to tune the search"
    )
    parser.add_argument("--only-sweep", action="store_true")
    given = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
    peers = {each.__name__: [each] for each in (defaults, autobatch, rule_of_thumb, recommend, random_search)}
    columns = ({} if given.only_sweep else peers | {"tpe": TPES}) | {"sweep": [sweep]}
    print("grid | settings | budget |", " | ".join([*columns, "whole_sweep"]))
    for file in sorted(grids.FOLDER.glob("*.jsonl")) if given.seeds else ():
        grid = grids.load(file.stem)
        worlds = [Replay(grid, seed) for seed in range(given.seeds)]
        print(
            f"{file.stem} | {len(worlds[0].settings)} | {worlds[0].budget:.0f} s |",
            _scores(worlds, [*columns.values(), [whole_sweep]]),
            flush=True,
        )
    if seeds := range(*given.machines):
        print(f"{len(seeds)} simulated machines | | 300 s |", _scores(map(Simulation, seeds), columns.values()))


if __name__ == "__main__":
    main()

"""Scores ways of choosing settings, on the recorded grids and on simulated machines. Nothing here is timed."""

import argparse
import random
from statistics import fmean

import optuna

from benchmarks import grids
from benchmarks.grids import Replay
from benchmarks.synthetic import Synthetic
from yolotune.advice.recommend import recommendation
from yolotune.domain.errors import YolotuneError
from yolotune.domain.options import Options
from yolotune.domain.trial import Request
from yolotune.search.run import Search
from yolotune.search.space import baseline_settings


class OutOfTime(KeyboardInterrupt):
    """Stops a sweep as Ctrl-C does, which makes it name its pick so far."""


class Simulation:
    """Its grid would take hours to run, so every method gets the default budget instead."""

    def __init__(self, seed):
        self.machine = Synthetic(seed)
        self.context, self.measure, self.budget = self.machine.context, self.machine.measure, Options.budget
        self.lists = {"compile": (False,), "val_batch": (None,), "tf32": (False,), "cudnn_benchmark": (False,)}
        self.lists |= {"prefetch": (None,), "val_workers": (None,)}
        self.settings = grids.every_setting(self.context, self.lists)
        self.seconds = {s: seconds for s in self.settings if (seconds := self.truth(s))}

    def truth(self, settings):
        """A sweep can reach a few settings that the grid does not list."""
        runs = settings and self.machine.stable(settings)
        return self.machine.trial(settings).job_seconds(self.context.job.epochs) if runs else None


def _nearest(world, wanted):
    return min([*world.seconds, *world.settings], key=lambda s: len(s.differences(wanted)))


def defaults(world, seed):
    return baseline_settings(world.context)


def rule_of_thumb(world, seed):
    return _nearest(world, grids.rule_of_thumb(world.context, max(s.batch for s in world.seconds)))


def recommend(world, seed):
    try:
        return _nearest(world, recommendation(world.context).settings)
    except YolotuneError:
        return None


class _Seen:
    """What a blind search knows: its own timings, and nothing once the budget is spent."""

    def __init__(self, world):
        self.world, self.spent, self.seconds = world, 0.0, {}

    def run(self, settings):
        trial = self.world.measure(Request(settings, False))
        self.spent += trial.wall_seconds
        if self.spent > self.world.budget or not trial.ok or settings not in self.world.seconds:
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


def tpe(world, seed):
    seen, study = _Seen(world), optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed))
    axes = {name: list(dict.fromkeys(vars(s)[name] for s in world.settings)) for name in world.settings[0].as_dict()}
    while seen.spent < world.budget:
        trial = study.ask()
        wanted = {name: trial.suggest_categorical(name, values) for name, values in axes.items() if len(values) > 1}
        settings = min(world.settings, key=lambda s: sum(vars(s)[name] != value for name, value in wanted.items()))
        study.tell(trial, seen.run(settings) or 1e12)
    return seen.best()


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


def _scores(worlds, methods):
    """The share of the best setting's speed that each method's pick reaches. A pick that fails scores 0."""
    scores = {method: [] for method in methods}
    for seed, world in enumerate(worlds):
        for method in methods:
            seconds = world.truth(method(world, seed))
            scores[method].append(min(1.0, min(world.seconds.values()) / seconds) if seconds else 0.0)
    return " | ".join(f"{fmean(values):.1%}" for values in scores.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument(
        "--machines", type=int, nargs=2, default=[1000, 1020], help="seeds below 100 were used to tune the search"
    )
    given = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    methods = [defaults, rule_of_thumb, recommend, random_search, tpe, sweep]
    print("grid | settings | budget |", " | ".join(method.__name__ for method in [*methods, whole_sweep]))
    for file in sorted(grids.FOLDER.glob("*.jsonl")):
        worlds = [Replay(grids.load(file.stem), seed) for seed in range(given.seeds)]
        print(
            f"{file.stem} | {len(worlds[0].settings)} | {worlds[0].budget:.0f} s |",
            _scores(worlds, [*methods, whole_sweep]),
            flush=True,
        )
    if seeds := range(*given.machines):
        print(f"{len(seeds)} simulated machines | | 300 s |", _scores(map(Simulation, seeds), methods))


if __name__ == "__main__":
    main()

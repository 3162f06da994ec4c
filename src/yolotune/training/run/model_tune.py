"""Runs the trainings of `model.tune()` under a plan.

Each is one `python -m yolotune.training.run.model_tune FILE train key=value ...`.
"""

import contextlib
import functools
import sys
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from ultralytics.cfg import entrypoint
from ultralytics.engine.model import Model

from yolotune.domain.messages import say
from yolotune.store import pickles
from yolotune.store.scratch import scratch_folder
from yolotune.training.compat import tuner
from yolotune.training.run.launcher import Run, run_training


@contextlib.contextmanager
def trainings_under(run: Run, searched: Collection[str]) -> Iterator[None]:
    """Run the tuner's trainings under the plan, inside the block.

    `run.plan.train` holds the arguments that the plan changes. The tuner keeps control of those that it searches.
    """
    plan = replace(run.plan, train={key: value for key, value in run.plan.train.items() if key not in searched})
    if "batch" in searched and plan.settings and plan.settings.kind == "cpu":  # it may not divide among ranks
        plan = replace(plan, settings=plan.settings.but(ranks=1))
    with scratch_folder() as folder:
        pickles.pack(file := Path(folder, "run"), replace(run, plan=plan, args_are_final=True))
        with tuner.trainings_through([sys.executable, "-m", __name__, str(file)]):
            yield


def _trial(file: Path, words: list[str]) -> None:
    run, plain = pickles.unpack(file), Model.train

    def train(model: Any, /, trainer: Any = None, **args: Any) -> Any:
        plan = replace(run.plan, train=args | run.plan.train)
        return run_training(replace(run, plan=plan), model, say, trainer, functools.partial(plain, model))

    Model.train, sys.argv[:] = train, ["yolo", *words]
    entrypoint()


if __name__ == "__main__":
    _trial(Path(sys.argv[1]), sys.argv[2:])

"""Trains as one of a run's other ranks: `python -m yolotune.training.run.join FOLDER RANK OWNER_PID`."""

import os
import sys
import traceback
from pathlib import Path

from yolotune.domain.errors import CaptureError
from yolotune.store import pickles
from yolotune.training.compat import environment, models
from yolotune.training.lifeline import die_with, exit_with_children
from yolotune.training.ranks import Group
from yolotune.training.run.launcher import Trainable, load_model, train_this_rank
from yolotune.training.usercode import carry


def _join(folder: Path, rank: int, owner: int) -> None:
    die_with(owner)
    os.chdir(os.environ["YOLOTUNE_WORKDIR"])
    environment.cut_integrations()
    run = pickles.unpack(folder / "run")
    assert run.plan.settings
    if run.carried:
        carry.receive(run.carried.content)
    trainer = carry.trainer_class(run.plan.trainer)
    model = load_model(run.plan.train.get("model"), run.plan.train.get("task"))
    trainable = Trainable(model, trainer or models.stock_trainer(model), carry.train_method(model), bool(run.carried))
    try:
        train_this_rank(run, trainable, Group.local(rank, run.plan.settings.ranks, folder), lambda message: None)
    except CaptureError as error:
        print(f"yolotune: On rank {rank}: {error}", file=sys.stderr, flush=True)
        exit_with_children(1)
    except BaseException:  # a normal exit would wait for the other ranks
        traceback.print_exc()
        exit_with_children(1)


if __name__ == "__main__":
    _join(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))

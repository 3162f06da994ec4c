"""Real training under a plan. The calling process is rank 0, so that its callbacks and its output stay its own.

`python -m yolotune.training.run FOLDER RANK OWNER_PID` is one of the other ranks.
"""

import contextlib
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ultralytics import YOLO

from yolotune import storage
from yolotune.domain.errors import WITHOUT, CaptureError, YolotuneError
from yolotune.domain.result import Plan, RunRecord
from yolotune.domain.settings import Settings
from yolotune.training.apply import Applied
from yolotune.training.at_stake import AtStake
from yolotune.training.compat import environment, gpus, models
from yolotune.training.graphs import CaptureFailed
from yolotune.training.identity import Identity
from yolotune.training.lifeline import die_with, exit_with_children
from yolotune.training.observe import StepClock
from yolotune.training.pace import Pace
from yolotune.training.ranks import Group, leave

_PATIENCE = 60  # seconds for rank 0 to notice a dead rank by itself; NCCL never does


@dataclass(frozen=True)
class Run:
    plan: Plan
    cores: tuple[tuple[int, ...], ...] = ()
    record: RunRecord | None = None


def _less_those_left_out(settings: Settings | None) -> Settings | None:
    names = {name.strip() for name in os.environ.get(WITHOUT, "").split(",")}
    return settings and settings.but(accelerations=tuple(name for name in settings.accelerations if name not in names))


def _train(run: Run, model: Any, group: Group | None, say: Callable[[str], None]) -> Any:
    plan, args = run.plan, environment.accepted(run.plan.train)
    cores = run.cores[(group.local_rank if group else 0) % len(run.cores)] if run.cores else ()
    applied, at_stake = Applied(_less_those_left_out(plan.settings), group, cores, check=True, say=say), AtStake()
    with applied.process(), contextlib.ExitStack() as held:
        if group and group.rank:  # or it might take the run folder's name before rank 0 does
            args["project"] = held.enter_context(tempfile.TemporaryDirectory(prefix="yolotune-rank-"))
        name, task = args.pop("model", None), args.pop("task", None)
        model = YOLO(name, task=task) if model is None else model
        trainer = models.trainer_class(model, plan.trainer)
        if args.get("resume"):  # older releases resume from the model's file, whatever `resume` names
            model.ckpt_path = args["resume"]
        if not group and "," in str(args.get("device")):
            # A config for several GPUs goes to Ultralytics' own launcher, which cannot take a class made here.
            args["device"] = gpus.as_on_the_host(args["device"])
        else:
            if args.get("device") is not None:
                args["device"] = held.enter_context(gpus.claimed(str(args["device"])))
            pace = Pace(plan.measured, say, group.size if group else 1)
            hooks = Identity(run.record, dict(args), held), at_stake, pace, StepClock(pace.saw)
            trainer = applied.trainer(trainer, *hooks)
        try:
            with contextlib.ExitStack() as after:
                if group:
                    after.callback(leave)
                return type(model).train(model, trainer=trainer, **args)
        except Exception as error:
            if failure := CaptureFailed.behind(error):
                raise at_stake.error(failure) from error
            raise


@contextlib.contextmanager
def _other_ranks(run: Run, size: int, warn: Callable[[str], None]) -> Iterator[Group]:
    with tempfile.TemporaryDirectory(prefix="yolotune-ranks-") as name:
        folder, finished = Path(name), threading.Event()
        storage.pack(folder / "run", run)
        env = os.environ | {"YOLO_VERBOSE": "false", "YOLO_OFFLINE": "true"}
        commands = ([sys.executable, "-m", __name__, name, str(rank), str(os.getpid())] for rank in range(1, size))
        ranks = [subprocess.Popen(command, env=env, start_new_session=True) for command in commands]

        def watch() -> None:
            while not finished.wait(1):
                if any(rank.poll() for rank in ranks) and not finished.wait(_PATIENCE):
                    warn("Another rank has died, and this one cannot go on without it.")
                    exit_with_children(1)

        threading.Thread(target=watch, daemon=True).start()
        try:
            yield Group.local(0, size, folder)
        finally:
            finished.set()
            for rank in ranks:
                rank.kill()
                rank.wait()
                if sys.platform != "win32":
                    with contextlib.suppress(OSError):
                        os.killpg(rank.pid, 9)


def run_training(run: Run, model: Any, warn: Callable[[str], None]) -> Any:
    plan, args = run.plan, dict(run.plan.train)
    environment.check_accepted(args)
    if args.get("resume"):
        args["model"] = args["resume"]
    if model is None:
        try:
            model = YOLO(args["model"], task=args.get("task"))
        except Exception as error:
            raise YolotuneError(
                f"Cannot load {args['model']}: {error}", "Give model= a file that is on this machine."
            ) from None
    run = replace(run, plan=replace(plan, train=args))
    if group := Group.from_torchrun():
        return _train(run, model, group, warn)
    if not plan.settings or plan.settings.ranks == 1:
        return _train(run, model, None, warn)
    with _other_ranks(run, plan.settings.ranks, warn) as group:
        return _train(run, model, group, warn)


def _join(folder: Path, rank: int, owner: int) -> None:
    die_with(owner)
    environment.cut_integrations()
    run = storage.unpack(folder / "run")
    assert run.plan.settings
    try:
        _train(run, None, Group.local(rank, run.plan.settings.ranks, folder), lambda message: None)
    except CaptureError as error:
        sys.exit(f"yolotune: On rank {rank}: {error}")


if __name__ == "__main__":
    _join(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))

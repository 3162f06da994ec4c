"""Stops a job's process at chosen moments, starts it again, and reads what its run has left."""

import contextlib
import csv
import os
import signal
import threading
import time

import psutil
import torch

from tests import forked
from yolotune.training.accelerations.checks.compare import identical
from yolotune.training.run.keeping import state_file
from yolotune.training.step_clock import StepClock


def at_a_batch(epoch, batch, number=signal.SIGKILL):
    """Run this in the job's process. It is no code of the user's, so everything that would be on stays on."""
    plain, seen = StepClock.before_callbacks, []

    def watch(self, trainer, event):
        if event == "on_train_batch_start" and trainer.epoch == epoch:
            seen.append(1)
            if len(seen) > batch:
                os.kill(os.getpid(), number)
                time.sleep(30)
        plain(self, trainer, event)

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it ignored
    StepClock.before_callbacks = watch


def short_of_memory(then):
    """Run this in the job's process. A batch of over four images fails, so Ultralytics halves it."""
    from ultralytics.models.yolo.detect import DetectionTrainer

    plain = DetectionTrainer.preprocess_batch

    def preprocess_batch(trainer, batch):
        if len(batch["img"]) > 4:
            raise RuntimeError("out of memory")
        return plain(trainer, batch)

    DetectionTrainer.preprocess_batch = preprocess_batch
    then()


def after_a_while(seconds):
    """Run this in the job's process. The time counts from the first epoch's start."""
    plain, timer = StepClock.after_callbacks, threading.Timer(seconds, os.kill, (os.getpid(), signal.SIGKILL))
    timer.daemon = True

    def watch(self, trainer, event):
        if event == "on_train_epoch_start" and not timer.ident:
            timer.start()
        plain(self, trainer, event)

    StepClock.after_callbacks = watch


def rows(run):
    """The lines of results.csv, without their times."""
    with contextlib.suppress(FileNotFoundError), (run / "results.csv").open() as file:
        return [{key: value for key, value in row.items() if key != "time"} for row in csv.DictReader(file)]
    return []


def outcome(run):
    files = (torch.load(run / "weights" / name, weights_only=False) for name in ("last.pt", "best.pt"))
    shared = state_file.read(run).shared
    exact = {name: shared[name] for name in ("weights", "ema", "updates", "optimizer", "scaler", "stopper")}
    return {"rows": rows(run), "files": [each["model"].state_dict() for each in files], **exact}


def differences(ours, theirs):
    ours, theirs = outcome(ours), outcome(theirs)
    return [name for name in theirs if not identical(ours[name], theirs[name])]


def stopped(folder, words, first, env=None):
    """Run the command, and require that it did not reach its end."""
    ended = forked.yolotune(folder, *words, code=None, first=first, env=env)
    assert ended.code in {-2, -9, -15, 130, 143}, ended.output[-4000:]
    return ended


def processes_in(folder):
    return [each for each in psutil.process_iter(["cwd"]) if each.info["cwd"] == str(folder.resolve())]

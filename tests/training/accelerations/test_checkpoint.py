"""A checkpoint is written beside the next epoch, and whoever reads it finds it whole and current."""

import errno
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch

from tests.support import TINY, mounted
from tests.whole_runs import Diary, train
from yolotune.domain.errors import YolotuneError
from yolotune.training.accelerations import checkpoint
from yolotune.training.accelerations.checks import compare
from yolotune.training.compat import checkpoints

pytestmark = [pytest.mark.trainer, pytest.mark.usefixtures("trained_before")]


def epoch_in(file):
    return torch.load(file, weights_only=False)["epoch"]


def epochs_in(results):
    return [int(line.partition(",")[0]) for line in Path(results).read_text().splitlines()[1:]]


@pytest.fixture
def slow_disk(monkeypatch):
    """A write ends only when someone waits for it."""
    awaited, write, finish = threading.Semaphore(0), checkpoint._write, checkpoint.Checkpoint.finish

    def wait(self):
        if self._writing:
            awaited.release()
        finish(self)

    def when_awaited(*args):
        assert threading.current_thread() is threading.main_thread() or awaited.acquire(timeout=60)
        write(*args)

    monkeypatch.setattr(checkpoint, "_write", when_awaited)
    monkeypatch.setattr(checkpoint.Checkpoint, "finish", wait)


@pytest.mark.parametrize("optimizer", ["SGD", "AdamW"])
def test_training_goes_on_meanwhile_and_the_files_are_the_same(own_data, tmp_path, slow_disk, monkeypatch, optimizer):
    job, seen, note = {"optimizer": optimizer, "save_period": 1, "val": True}, [], Diary.after_callbacks
    plain = train(TINY, own_data, tmp_path, name="a", **job).trainer.wdir.rename(tmp_path / "plain")

    def look(self, trainer, event):
        note(self, trainer, event)
        if event == "on_train_batch_end":
            seen.append(epoch_in(trainer.last) if trainer.last.exists() else None)

    monkeypatch.setattr(Diary, "after_callbacks", look)
    (tmp_path / "a/results.csv").unlink()
    ours = train(TINY, own_data, tmp_path, ["checkpoint"], check=True, name="a", **job)
    assert seen == [None] * 16 + [0] * 8 and ours.usage["checkpoint"].ran == 3
    assert {file.name for file in ours.trainer.save_dir.rglob("*")} - {"weights", "args.yaml", "results.csv"} == {
        file.name for file in plain.iterdir()
    }
    for file in plain.iterdir():
        both = [checkpoints.contents(each) for each in (ours.trainer.wdir / file.name, file)]
        assert both[0]["train_results"].pop("time") != both[1]["train_results"].pop("time")
        assert (
            compare.identical(*both)
            and abs((ours.trainer.wdir / file.name).stat().st_size - file.stat().st_size) < 2000
        )


@pytest.mark.parametrize("event", ["on_model_save", "on_fit_epoch_end", "on_train_batch_start"])
def test_a_callback_finds_the_latest(own_data, tmp_path, slow_disk, event):
    seen = set()

    def read(trainer):
        if trainer.epoch or "batch" not in event:
            seen.add(trainer.epoch - epoch_in(trainer.wdir / "last.pt"))

    train(TINY, own_data, tmp_path, ["checkpoint"], callbacks={event: read})
    assert seen == {int("batch" in event)}


def test_nan_recovery_and_a_broken_average_go_as_in_plain_training(own_data, tmp_path, slow_disk, monkeypatch):
    note = Diary.after_callbacks

    def poison(self, trainer, event):
        note(self, trainer, event)
        if event == "on_train_batch_end" and len(self.steps) == 16:
            trainer.loss = trainer.loss * float("nan")
        if event == "on_train_epoch_end" and trainer.epoch == 2:
            next(trainer.ema.ema.parameters()).data[0] = float("inf")

    monkeypatch.setattr(Diary, "after_callbacks", poison)
    plain, ours = (train(TINY, own_data, tmp_path, each, name=f"n{len(each)}") for each in ((), ["checkpoint"]))
    assert compare.identical(*([step["weights"] for step in run.steps] for run in (ours, plain)))
    assert compare.identical(*(checkpoints.contents(run.trainer.last)["ema"] for run in (ours, plain)))
    assert ours.usage["checkpoint"].fell_back == 1


SMALL_DISK = """
import shutil, sys
from tests.training.accelerations.test_checkpoint import *
disk, spare = Path(sys.argv[2]), float(sys.argv[3])

def fill(trainer):
    if trainer.epoch == 1:
        (disk / "other").write_bytes(bytes(shutil.disk_usage(disk).free - int(spare * trainer.last.stat().st_size)))

run = train(TINY, sys.argv[1], disk, ["checkpoint"], check=True, callbacks={"on_train_epoch_start": fill}, name="a")
assert "No space left" in run.said[0] and epoch_in(run.trainer.last) == 2 and epochs_in(run.trainer.csv) == [1, 2, 3]
"""


@pytest.mark.parametrize("spare", [0.3, 1.5])
def test_with_room_for_two_checkpoints_and_not_four_it_saves_in_place(own_data, tmp_path, spare):
    (disk := tmp_path / "disk").mkdir()
    command = [
        *mounted(f"-t tmpfs -o size=4m none {disk}"),
        sys.executable,
        "-c",
        SMALL_DISK,
        own_data,
        disk,
        str(spare),
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]


def test_where_plain_saving_fails_too_the_run_ends_with_the_cause(own_data, tmp_path, monkeypatch):
    def fill_the_disk(stand_in, save=checkpoints.save):
        if stand_in.epoch:
            raise OSError(errno.ENOSPC, "No space left on device")
        save(stand_in)

    monkeypatch.setattr(checkpoints, "save", fill_the_disk)
    with pytest.raises(YolotuneError, match=r"epoch 2 could not be written .* No space left.*\n?.*Make room"):
        train(TINY, own_data, tmp_path, ["checkpoint"], name="a")
    weights = tmp_path / "a/weights"
    assert epoch_in(weights / "last.pt") == 0 and {file.name for file in weights.iterdir()} == {"last.pt", "best.pt"}


def test_at_every_step_a_kill_would_leave_each_epoch_once(own_data, tmp_path, slow_disk, monkeypatch):
    seen, note = set(), Diary.after_callbacks

    def look(self, trainer, event):
        note(self, trainer, event)
        if event == "on_train_batch_end" and trainer.last.exists():
            seen.add((epoch_in(trainer.last) + 1, epochs_in(trainer.csv)[-1]))

    monkeypatch.setattr(Diary, "after_callbacks", look)
    ours = train(TINY, own_data, tmp_path, ["checkpoint"], epochs=4)
    assert seen == {(1, 1), (2, 2)} and epochs_in(ours.trainer.csv) == [1, 2, 3, 4]


def test_an_interrupted_run_finishes_its_write(own_data, tmp_path, slow_disk, monkeypatch):
    def interrupt(self, trainer, event):
        if event == "on_train_batch_end" and trainer.epoch == 1:
            raise KeyboardInterrupt

    monkeypatch.setattr(Diary, "after_callbacks", interrupt)
    with pytest.raises(KeyboardInterrupt):
        train(TINY, own_data, tmp_path, ["checkpoint"], name="a")
    assert epoch_in(tmp_path / "a/weights/last.pt") == 0


def test_ctrl_c_in_the_writing_thread_loses_no_checkpoint(own_data, tmp_path, monkeypatch):
    def interrupted(stand_in, save=checkpoints.save):
        if threading.current_thread() is not threading.main_thread():
            raise KeyboardInterrupt
        save(stand_in)

    monkeypatch.setattr(checkpoints, "save", interrupted)
    trainer = train(TINY, own_data, tmp_path, ["checkpoint"], epochs=2).trainer
    assert epoch_in(trainer.last) == 1 and epochs_in(trainer.csv) == [1, 2]


def test_after_a_fault_of_ours_plain_ultralytics_saves(own_data, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint.saving, "put_in_place", None)
    saved = []
    callbacks = {"on_model_save": lambda trainer: saved.append(epoch_in(trainer.last))}
    ours = train(TINY, own_data, tmp_path, ["checkpoint"], callbacks=callbacks)
    assert saved == [0, 1, 2] and ours.usage["checkpoint"].fell_back == 2 and "epoch 1 failed" in ours.said[0]


def test_a_callback_that_saves_finds_its_file_and_a_link_stays_a_link(own_data, tmp_path, slow_disk):
    def save(trainer):
        if trainer.epoch:  # older releases cannot save before there are results
            trainer.save_model()
            saved.append(epoch_in(trainer.last))

    saved, elsewhere = [], tmp_path / "elsewhere.pt"
    callbacks = {"on_train_epoch_end": save, "on_train_start": lambda trainer: trainer.last.symlink_to(elsewhere)}
    ours = train(TINY, own_data, tmp_path, ["checkpoint"], callbacks=callbacks)
    assert saved == [1, 2] and ours.trainer.last.is_symlink() and epoch_in(elsewhere) == 2


def test_a_folder_that_cannot_rename_is_found_at_the_start(own_data, tmp_path, monkeypatch):
    def refuse(file, target):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(checkpoint.Path, "replace", refuse)
    ours = train(TINY, own_data, tmp_path, ["checkpoint"], check=True, epochs=1)
    assert ours.usage["checkpoint"].check.status == "unavailable" and epoch_in(ours.trainer.last) == 0

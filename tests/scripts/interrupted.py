"""Stops itself in its second epoch, and resumes with the arguments that it started with."""

import contextlib
from pathlib import Path

from ultralytics import YOLO

ARGS = {"data": "data/data.yaml", "imgsz": 64, "epochs": 2, "batch": 16, "close_mosaic": 0, "plots": False}


def stop(trainer):
    if trainer.epoch:
        raise InterruptedError


if __name__ == "__main__":
    model = YOLO("tiny.yaml")
    model.add_callback("on_train_epoch_start", stop)
    with contextlib.suppress(InterruptedError):
        model.train(**ARGS, project=Path.cwd() / "runs")
    model = YOLO("runs/train/weights/last.pt")
    model.train(**ARGS, resume=True)
    Path("said.txt").write_text(f"batch {model.trainer.batch_size}, from epoch {model.trainer.start_epoch}")

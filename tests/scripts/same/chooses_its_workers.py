"""A callback gives the loader a worker on a CPU, where Ultralytics would start none."""

from common import JOB, saw
from ultralytics import YOLO

if __name__ == "__main__":
    model = YOLO("tiny.yaml")
    model.add_callback("on_pretrain_routine_start", lambda trainer: setattr(trainer.args, "workers", 1))
    model.train(**JOB | {"epochs": 1})
    saw(model.trainer.train_loader.num_workers)

"""A callback turns mosaic off, which a loader without workers follows at once."""

from common import JOB
from ultralytics import YOLO

model = YOLO("tiny.yaml")
model.add_callback("on_train_epoch_end", lambda trainer: trainer.train_loader.dataset.close_mosaic(trainer.args))
model.train(**JOB)

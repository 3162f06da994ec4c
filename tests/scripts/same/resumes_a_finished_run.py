"""Newer releases warn and start another run, with this call's arguments. Older ones raise."""

from common import JOB, saw
from ultralytics import YOLO

(first := YOLO("tiny.yaml")).train(**JOB | {"batch": 4, "epochs": 1})
try:
    (second := YOLO(first.trainer.last)).train(resume=True, **{key: JOB[key] for key in JOB.keys() - {"batch"}})
    saw(second.trainer.batch_size)
except AssertionError:
    saw("finished")

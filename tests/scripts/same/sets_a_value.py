"""The script sets a value in a module of its own, which a new process would import afresh."""

import fading
from common import JOB
from ultralytics import YOLO

if __name__ == "__main__":
    fading.shift = 3
    YOLO("tiny.yaml").train(**JOB)

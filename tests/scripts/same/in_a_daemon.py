"""Trains in a daemonic process, as a task queue's worker is."""

import multiprocessing

from common import JOB, saw
from ultralytics import YOLO

process = multiprocessing.get_context("fork").Process(target=lambda: YOLO("tiny.yaml").train(**JOB), daemon=True)
process.start()
process.join()
saw(process.exitcode)

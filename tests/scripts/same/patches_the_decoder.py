"""Trains once as it is, and once with OpenCV's resizing replaced."""

import cv2
from common import JOB
from ultralytics import YOLO

YOLO("tiny.yaml").train(**JOB)
resize = cv2.resize
cv2.resize = lambda image, size, **options: resize(image, size, interpolation=cv2.INTER_NEAREST)
YOLO("tiny.yaml").train(**JOB)

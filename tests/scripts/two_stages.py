"""The head first, then everything, on one object. It has no main guard."""

from pathlib import Path

from ultralytics import YOLO

common = {"data": "data/data.yaml", "imgsz": 64, "epochs": 1, "plots": False, "project": str(Path.cwd() / "runs")}
with open("said.txt", "a") as said:
    said.write("once")
model = YOLO("tiny.yaml")
model.train(**common, name="head", freeze=3)
model.overrides.setdefault("model", "tiny.yaml")  # which Ultralytics 8.4.2 loses in training
model.train(**common, name="whole", batch=8, freeze=0)

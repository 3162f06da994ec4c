"""Options from argparse, one of which has the name of one of ours, and an exit code of its own."""

import argparse
import sys
from pathlib import Path

from ultralytics import YOLO


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--budget", type=float, default=0.01)
    options = parser.parse_args()
    metrics = YOLO("tiny.yaml").train(
        model="tiny.yaml", data="data/data.yaml", imgsz=64, epochs=options.epochs, lr0=options.budget,
        optimizer="SGD", plots=False, project=Path.cwd() / "runs",
    )  # fmt: skip
    Path("said.txt").write_text(f"{type(metrics).__name__} {sys.argv[1:]} {Path(sys.path[0]) == Path.cwd()}")
    return 7


if __name__ == "__main__":
    sys.exit(main())

"""A fork darkens each image by the number in a file. The script trains twice, and changes that number between."""

from pathlib import Path

from common import JOB, use_a_fork

line = "h0, w0 = im.shape[:2]"
use_a_fork("data/base.py", line, f"im = im // int(Path('divisor').read_text()); {line}")

from ultralytics import YOLO  # noqa: E402

for divisor in "23":
    Path("divisor").write_text(divisor)
    YOLO("tiny.yaml").train(**JOB)

"""Beside it lies a changed copy of `ultralytics/`, which has a layer more."""

from pathlib import Path

import ultralytics

if __name__ == "__main__":
    model = ultralytics.YOLO("halved.yaml")
    model.train(data="data/data.yaml", imgsz=64, epochs=1, plots=False, project=Path.cwd() / "runs")
    Path("said.txt").write_text(str(Path(ultralytics.__file__).relative_to(Path.cwd())))

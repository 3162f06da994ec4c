"""Train from a file of arguments, validate and export."""

from pathlib import Path

from ultralytics import YOLO

if __name__ == "__main__":
    Path("hyp.yaml").write_text("data: data/data.yaml\nimgsz: 64\nepochs: 1\nmosaic: 0.5\nplots: false\n")
    model = YOLO("tiny.yaml")
    model.train(cfg="hyp.yaml", project=Path.cwd() / "runs")
    metrics = model.val(data="data/data.yaml", plots=False, project=Path.cwd() / "checked")
    exported = Path(model.export(format="torchscript", imgsz=64))
    Path("said.txt").write_text(f"{sorted(metrics.results_dict)} {exported.name} {exported.exists()}")

"""Its labels are in one JSON file, which a key of its own in data.yaml names, under each image's file name."""

import json
from pathlib import Path

import numpy as np
from ultralytics import YOLO
from ultralytics.data.dataset import YOLODataset
from ultralytics.models.yolo.detect import DetectionTrainer


class FromJson(YOLODataset):
    def get_labels(self):
        boxes = json.loads((self.data["path"] / self.data["boxes"]).read_text())
        with (self.data["path"] / "reads.log").open("a") as log:
            log.write("read\n")
        rows = [np.array(boxes[f"{Path(file).parent.name}/{Path(file).name}"], np.float32) for file in self.im_files]
        self.counts = np.array([len(each) for each in rows])
        fixed = {"shape": (72, 96), "segments": [], "keypoints": None, "normalized": True, "bbox_format": "xywh"}
        pairs = zip(self.im_files, rows, strict=True)
        return [{"im_file": file, "cls": each[:, :1], "bboxes": each[:, 1:], **fixed} for file, each in pairs]

    def __getitem__(self, index):
        assert self.counts[index]
        return super().__getitem__(index)


class Trainer(DetectionTrainer):
    def build_dataset(self, img_path, mode="train", batch=None):
        options = {"imgsz": self.args.imgsz, "batch_size": batch, "augment": mode == "train", "hyp": self.args}
        return FromJson(img_path=img_path, data=self.data, **options)


model = YOLO("tiny.yaml")
model.train(trainer=Trainer, data="json/data.yaml", imgsz=64, epochs=1, plots=False, project=Path.cwd() / "runs")
Path("said.txt").write_text(Path("json/reads.log").read_text())

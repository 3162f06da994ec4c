"""A trainer builds Ultralytics' loader itself, around a sampler of its own."""

import torch
from common import JOB
from ultralytics import YOLO
from ultralytics.data import build
from ultralytics.models.yolo.detect import DetectionTrainer


class Trainer(DetectionTrainer):
    def get_dataloader(self, dataset_path, batch_size=16, rank=0, mode="train"):
        dataset = self.build_dataset(dataset_path, mode, batch_size)
        sampler = torch.utils.data.RandomSampler(dataset, replacement=True) if mode == "train" else None
        loader = build.InfiniteDataLoader(dataset, batch_size, sampler=sampler, collate_fn=dataset.collate_fn)
        assert isinstance(loader, build.InfiniteDataLoader)
        return loader


YOLO("tiny.yaml").train(trainer=Trainer, **JOB)

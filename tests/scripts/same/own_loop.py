"""A trainer's own loop takes two backward passes through one graph."""

from common import JOB, saw
from ultralytics import YOLO
from ultralytics.models.yolo.detect import DetectionTrainer


class Trainer(DetectionTrainer):
    def _do_train(self, *world_size):
        self._setup_train(*world_size)
        self.run_callbacks("on_train_start")
        self.model.train()
        for batch in self.train_loader:
            self.run_callbacks("on_train_batch_start")
            self.loss, *others = self.model(self.preprocess_batch(batch))[0]
            self.scaler.scale(self.loss).backward(retain_graph=True)
            self.scaler.scale(sum(others)).backward()
            self.optimizer_step()
            self.run_callbacks("on_train_batch_end")
            saw(self.loss.item())
        raise SystemExit


YOLO("tiny.yaml").train(trainer=Trainer, **JOB)

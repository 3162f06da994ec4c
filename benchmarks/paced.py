"""Simulated devices: the real loader and trainer loop, with the device's step replaced by a wait."""

import os
import time

import torch
from ultralytics.models.yolo.detect import DetectionTrainer


class Paced(DetectionTrainer):
    simulated = True
    step_seconds = 0.02
    image_seconds = 0.001
    largest_batch = 1024
    first_step_seconds = 1.5  # a GPU loads its kernels then, and the workers prefetch meanwhile

    def preprocess_batch(self, batch):
        return batch  # a GPU would copy and scale the images itself

    def run_callbacks(self, event):
        super().run_callbacks(event)
        if event == "on_train_batch_end" and "PACED_STEP_TIMES" in os.environ:
            print(f"\nstep ended {time.monotonic()}", flush=True)

    def _setup_train(self):
        super()._setup_train()
        network = getattr(self.model, "module", self.model)
        blank = {"img": torch.zeros(2, 3, 64, 64), "batch_idx": torch.zeros(0), "cls": torch.zeros(0, 1)}
        items = network.loss(blank | {"bboxes": torch.zeros(0, 4)})[1]  # their form differs between releases
        weight, delays = next(network.parameters()), iter([self.first_step_seconds])

        def step(batch, preds=None):
            if len(batch["img"]) > self.largest_batch:
                raise torch.cuda.OutOfMemoryError("CUDA out of memory (simulated)")
            time.sleep(next(delays, 0) + self.step_seconds + self.image_seconds * len(batch["img"]))
            return 1 + 0 * weight.sum(), items

        network.loss = step
        network.predict = lambda images, *args, **kwargs: images  # older releases call the network first


class LoaderBound(Paced):
    """Faster than any loader that two cores can run."""

    step_seconds, image_seconds = 0.004, 0.0004


class Balanced(Paced):
    """About as fast as one worker on staged images."""

    step_seconds, image_seconds = 0.02, 0.005


class DeviceBound(Paced):
    step_seconds, image_seconds = 0.1, 0.03


class OutOfMemory(Paced):
    """Would gain from a large batch, and cannot hold even the default one."""

    step_seconds, image_seconds, largest_batch = 0.1, 0.01, 8

"""Simulated devices: the real loader and trainer loop, with the device's step replaced by a wait."""

import os
import time
from typing import ClassVar

import torch
from ultralytics.models.yolo.detect import DetectionTrainer


class Paced(DetectionTrainer):
    simulated = yolotune_may_add_processes = True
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

        def predict(images, *args, **kwargs):
            """One multiplication, whose type shows the precision that is in effect."""
            product = torch.ones(1, 1) @ torch.ones(1, 1)
            self.precision = product.dtype
            return product

        def step(batch, preds=None):
            if preds is None:
                network.predict(batch["img"])
            if len(batch["img"]) > self.largest_batch:
                raise torch.cuda.OutOfMemoryError("CUDA out of memory (simulated)")
            time.sleep(next(delays, 0) + self.step_seconds + self.image_seconds * len(batch["img"]))
            return 1 + 0 * weight.sum(), items

        network.loss, network.predict = step, predict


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


class H200(Paced):
    """YOLO11n at 640 px, by the trials in `grids/gpu`: 100 ms a step at batch 16, and 130 ms at 64.

    A process pays once for starting, for its first step, and for each shape, precision and layout. The cost of a shape
    was recorded for validation. Training has two more kernels for each convolution, and is charged three times that.
    """

    step_seconds, image_seconds, first_step_seconds = 0.09, 0.000625, 0
    start_seconds, loading_kernels_seconds, shape_seconds = 10, 8, 1.6
    paid: ClassVar[set] = set()

    def _pay_once(self, what, seconds):
        if what not in self.paid:
            self.paid.add(what)
            time.sleep(seconds)

    def _kernels(self, images):
        kernel = next(weight for weight in self.model.parameters() if weight.ndim == 4)
        return tuple(images.shape), kernel.is_contiguous(), self.precision

    def _setup_train(self):
        self._pay_once("start", self.start_seconds)
        super()._setup_train()
        network = getattr(self.model, "module", self.model)
        step, preprocess = network.loss, self.validator.preprocess

        def planned_step(batch, preds=None):
            result, first = step(batch, preds), "kernels" not in self.paid
            self._pay_once("kernels", self.loading_kernels_seconds)
            self._pay_once(("train", self._kernels(batch["img"])), 0 if first else 3 * self.shape_seconds)
            return result

        def planned_validation(batch):
            self._pay_once(("val", self._kernels(batch["img"])), self.shape_seconds)
            return preprocess(batch | {"img": batch["img"][..., :64, :64]})  # a corner, which costs a CPU little

        network.loss, self.validator.preprocess = planned_step, planned_validation

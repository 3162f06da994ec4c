"""Accelerations with a fault planted in each, and their declarations."""

import torch

from yolotune.knobs.declaration import Acceleration
from yolotune.training.accelerations import Accelerator


class Harmless(Accelerator):
    def forward(self, plain, inputs):
        return plain(inputs)


class ScaledGradient(Accelerator):
    def optimizer_step(self, plain):
        for weight in self.trainer.model.parameters():
            if weight.grad is not None:
                weight.grad.mul_(1.01)
        return plain()


class DroppedLabel(Accelerator):
    def preprocess_batch(self, plain, batch):
        return plain(batch | {key: batch[key][:-1] for key in ("cls", "bboxes", "batch_idx")})


class FrozenStatistics(Accelerator):
    def forward(self, plain, inputs):
        before = [buffer.clone() for buffer in self.trainer.model.buffers()]
        result = plain(inputs)
        for buffer, value in zip(self.trainer.model.buffers(), before, strict=True):
            buffer.data.copy_(value)
        return result


class StaleRate(Accelerator):
    rates = None

    def optimizer_step(self, plain):
        groups = self.trainer.optimizer.param_groups
        self.rates = self.rates or [group["lr"] for group in groups]
        for group, rate in zip(groups, self.rates, strict=True):
            group["lr"] = rate
        return plain()


class Unavailable(Accelerator):
    def unavailable(self):
        return "it needs a quantum computer."


class CannotInstall(Accelerator):
    def install(self):
        raise OSError("no compiler")


class Tenth(Accelerator):
    """Does its part in full and spoils the random state, so that all of it must be put back."""

    calls = 0

    def after(self, result):
        self.calls += 1
        if self.calls == 10:
            torch.rand(1)
            raise RuntimeError("the tenth step")
        return result


class RaisesInForward(Tenth):
    def forward(self, plain, inputs):
        return self.after(plain(inputs))


class RaisesInBackward(Tenth):
    def forward(self, plain, inputs):
        def late_in_backward(module, given, output):
            output.register_hook(self.after)

        with self.trainer.model.model[0].register_forward_hook(late_in_backward):
            return plain(inputs)


class RaisesInOptimizer(Tenth):
    def optimizer_step(self, plain):
        return self.after(plain())


class RaisesInPreprocessing(Tenth):
    def preprocess_batch(self, plain, batch):
        return self.after(plain(batch))


DECLARED = {
    name: Acceleration(name, f"tests.planted:{name}")
    for name, kind in dict(globals()).items()
    if isinstance(kind, type) and issubclass(kind, Accelerator)
}

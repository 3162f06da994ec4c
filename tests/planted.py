"""Accelerations with a fault planted in each, and their declarations."""

import numpy as np
import torch
from torch.utils._pytree import tree_map

from yolotune.knobs.declaration import Acceleration
from yolotune.store.image_pack import Pack
from yolotune.training.accelerations import Accelerator, augment, optimizer
from yolotune.training.accelerations.bf16 import Bf16
from yolotune.training.accelerations.channels_last import ChannelsLast
from yolotune.training.accelerations.loss import Loss
from yolotune.training.accelerations.recording.differentiable import Recorded
from yolotune.training.accelerations.state import workspace
from yolotune.training.compat import state


class Harmless(Accelerator):
    def forward(self, trainer, plain, inputs):
        return plain(inputs)


class ScaledGradient(Accelerator):
    def optimizer_step(self, trainer, plain):
        for weight in trainer.model.parameters():
            if weight.grad is not None:
                weight.grad.mul_(1.01)
        return plain()


class DroppedLabel(Accelerator):
    def preprocess_batch(self, trainer, plain, batch):
        return plain(batch | {key: batch[key][:-1] for key in ("cls", "bboxes", "batch_idx")})


class FrozenStatistics(Accelerator):
    def forward(self, trainer, plain, inputs):
        before = [buffer.clone() for buffer in trainer.model.buffers()]
        result = plain(inputs)
        for buffer, value in zip(trainer.model.buffers(), before, strict=True):
            buffer.data.copy_(value)
        return result


class StaleRate(Accelerator):
    rates = None

    def optimizer_step(self, trainer, plain):
        groups = trainer.optimizer.param_groups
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
    def forward(self, trainer, plain, inputs):
        return self.after(plain(inputs))


class RaisesInBackward(Tenth):
    def forward(self, trainer, plain, inputs):
        def late_in_backward(module, given, output):
            output.register_hook(self.after)

        with trainer.model.model[0].register_forward_hook(late_in_backward):
            return plain(inputs)


class RaisesInOptimizer(Tenth):
    def optimizer_step(self, trainer, plain):
        return self.after(plain())


class RaisesInPreprocessing(Tenth):
    def preprocess_batch(self, trainer, plain, batch):
        return self.after(plain(batch))


class Factor(Accelerator):
    """Multiplies every gradient."""

    factor = 1.0

    def optimizer_step(self, trainer, plain):
        torch._foreach_mul_(state.gradients(trainer), self.factor)
        return plain()


def _scaling_gradients(tree, factor):
    """The same values, whose gradients are multiplied."""

    def scaled(each):
        if torch.is_tensor(each) and each.requires_grad:
            (each := each.clone()).register_hook(lambda gradient: None if gradient is None else gradient * factor)
        return each

    return tree_map(scaled, tree)


def _after(patch, owner, name, change):
    sound = getattr(owner, name)
    patch.setattr(owner, name, lambda *args, **options: change(sound(*args, **options)))


def wrong_gradients(patch, name, factor):
    """In the real acceleration of that name."""
    if name == "optimizer":
        step = optimizer._Step.run
        patch.setattr(
            optimizer._Step,
            "run",
            lambda self, numbers: (self._gradients.flat[torch.float32].mul_(factor), step(self, numbers)),
        )
    else:
        owner, method = {"graph": (Recorded, "__call__"), "loss": (Loss, "_run"), "bf16": (Bf16, "forward")}.get(
            name, (ChannelsLast, "forward")
        )
        _after(patch, owner, method, lambda result: _scaling_gradients(result, factor))


def stale_weight(patch, name):
    """The graph goes on with the first layer's weight as it was, or the optimizer leaves the head's last bias alone."""
    owner, method = (Recorded, "forward") if name == "graph" else (optimizer.Optimizer, "_take_step")
    sound, first = getattr(owner, method), []

    def stale(self, *args):
        weights = self._gradients.weights if name == "graph" else workspace.of(self.trainer).gradients().weights
        weight = weights[0 if name == "graph" else -1].data
        first.append(now := weight.clone())
        if name == "graph":
            weight.copy_(first[0])
        result = sound(self, *args)
        weight.copy_(now)
        return result

    patch.setattr(owner, method, stale)


def wrong_pixel(patch, name):
    """One value of each packed image, or one row of each rendered one: rendering may be off by rounding."""

    def spoil(image):
        if name == "augment":
            image[:, :, 5] ^= 128
            return image
        if image:
            image = image._replace(image=np.array(image.image))
            image.image[5, 5, 0] ^= 1
        return image

    _after(patch, *((augment, "render_batch") if name == "augment" else (Pack, "get")), spoil)


DECLARED = {
    name: Acceleration(name, f"tests.planted:{name}")
    for name, kind in dict(globals()).items()
    if isinstance(kind, type) and issubclass(kind, Accelerator) and kind.__module__ == __name__
}

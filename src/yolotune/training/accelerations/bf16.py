"""Runs the network in bfloat16. The loss stays in fp32, because bf16 inputs would make it round the boxes."""

from typing import Any

import torch

from yolotune.knobs.declaration import BF16
from yolotune.training.accelerations import Accelerator
from yolotune.training.compat import models
from yolotune.training.seams import shadowed
from yolotune.training.trainer import Plain


class Bf16(Accelerator):
    _seen = False

    def is_stock(self) -> bool:
        # The user's own `amp=bf16` argument is left to Ultralytics.
        return bool(self.trainer.amp)

    def unavailable(self) -> str | None:
        return None if self.trainer.device.type in {"cpu", "cuda"} else "only a CPU or a CUDA GPU runs it."

    def rounding(self, images: Any) -> float:
        return BF16

    def in_effect(self) -> bool:
        return self._seen

    def _to_float(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            self._seen = self._seen or value.dtype == torch.bfloat16
            return value.float() if value.dtype == torch.bfloat16 else value
        if isinstance(value, dict):
            return {key: self._to_float(item) for key, item in value.items()}
        return type(value)(map(self._to_float, value)) if isinstance(value, list | tuple) else value

    def _predict(self, *args: Any, **kwargs: Any) -> Any:
        with torch.autocast(self.trainer.device.type, dtype=torch.bfloat16):
            return self._to_float(self._plain_predict(*args, **kwargs))

    def forward(self, trainer: Any, plain: Plain, inputs: Any) -> Any:
        network = models.network(trainer)
        self._plain_predict = network.predict
        # Every task's loss calls the network through `predict`.
        with shadowed(network, "predict", self._predict):
            return plain(inputs)

"""Applies settings to a trainer. Bursts and `yolotune train` both come through here."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from yolotune.domain.settings import Amp, Settings
from yolotune.inputs import installed
from yolotune.training import internals
from yolotune.training.ranks import Group, distributed


def _to_float(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.float() if value.dtype == torch.bfloat16 else value
    if isinstance(value, dict):
        return {key: _to_float(item) for key, item in value.items()}
    return type(value)(map(_to_float, value)) if isinstance(value, list | tuple) else value


def _in_bf16(forward: Callable[..., Any]) -> Callable[..., Any]:
    """The loss follows its input's type, and bf16 would round boxes by whole pixels."""

    def run(*args: Any, **kwargs: Any) -> Any:
        with torch.autocast("cpu", dtype=torch.bfloat16):
            return _to_float(forward(*args, **kwargs))

    return run


def _tuned(base: Any, settings: Settings) -> Any:
    class TunedTrainer(base):  # type: ignore[misc]
        cpu_bf16 = False

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs)
            self.args.workers = settings.workers
            if settings.threads:
                torch.set_num_threads(settings.threads)

        def set_model_attributes(self) -> None:
            super().set_model_attributes()
            if settings.channels_last and self.device.type != "mps":
                self.model.to(memory_format=torch.channels_last)

        def get_dataloader(self, dataset_path: Any, batch_size: int = 16, rank: int = 0, mode: str = "train") -> Any:
            workers: int | None = settings.workers
            if mode != "train":
                workers, batch_size = settings.val_workers, settings.val_batch or batch_size
            with internals.loader_options(workers, settings.prefetch):
                return super().get_dataloader(dataset_path, batch_size, rank, mode)

        def _setup_train(self) -> None:
            super()._setup_train()  # the EMA, which is what gets saved, is copied in here and stays unwrapped
            if settings.amp == "bf16" and self.device.type == "cpu":
                internals.wrap_forward(self.model, _in_bf16)
                self.cpu_bf16 = True

        def optimizer_step(self) -> None:
            if settings.channels_last:
                internals.flatten_gradients(self)
            super().optimizer_step()

        def save_model(self) -> Any:
            if not settings.channels_last:
                return super().save_model()
            with internals.portable_ema(self):
                return super().save_model()

    return TunedTrainer


def with_settings(base: Any, settings: Settings | None, group: Group | None) -> Any:
    """A trainer class that applies what Ultralytics has no key for. Without settings it stays stock."""
    trainer = _tuned(base, settings) if settings else base
    return distributed(trainer, group) if group else trainer


def accepted(args: dict[str, Any]) -> dict[str, Any]:
    """The arguments as this release takes them. `with_settings` applies channels-last where it has no such key."""
    stored = args.get("augmentations")
    if stored and isinstance(stored[0], dict) and not installed.restores_transforms():
        import albumentations

        args = args | {"augmentations": [albumentations.from_dict(transform) for transform in stored]}
    return {key: value for key, value in args.items() if key != "channels_last" or internals.has_key(key)}


def in_effect(trainer: Any, requested: Settings) -> Settings:
    """Read the settings back from the running trainer, since its arguments show only the request."""
    amp: Amp = "off"
    if trainer.amp or getattr(trainer, "cpu_bf16", False):
        amp = "bf16" if trainer.args.amp == "bf16" or trainer.device.type == "cpu" else "fp16"
    kernels = [p for p in trainer.model.parameters() if p.ndim == 4 and p.shape[1] > 1 and p.shape[2] > 1]
    return dataclasses.replace(
        requested,
        workers=trainer.train_loader.num_workers,
        batch=int(trainer.batch_size),
        cache=internals.cache_in_effect(trainer.train_loader.dataset),
        amp=amp,
        ranks=max(1, trainer.world_size),
        device=requested.device if trainer.device.type == requested.kind else trainer.device.type,
        threads=torch.get_num_threads(),
        channels_last=any(not kernel.is_contiguous() for kernel in kernels),
        compile=internals.is_compiled(trainer.model),
    )

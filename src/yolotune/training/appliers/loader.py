"""Applies the knobs of the loaders and their datasets."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from yolotune.domain.settings import Settings
from yolotune.store import manifest
from yolotune.training.appliers import Applier
from yolotune.training.compat import datasets, loaders
from yolotune.training.seams import replaced
from yolotune.training.trainer import Hook, Plain


class Workers(Applier):
    always = True

    def is_needed(self, baseline: Settings) -> bool:
        # A rank sees only its own GPU, so Ultralytics would not share the cores out.
        return self.settings.workers != baseline.workers or self.settings.ranks > 1

    def created(self, trainer: Any) -> None:
        trainer.args.workers = self.settings.workers  # the constructor sets 0 off CUDA

    def loader_options(self, mode: str) -> dict[str, Any]:
        return {"num_workers": self.settings.workers} if mode == "train" else {}

    def read_back(self, trainer: Any) -> Any:
        return trainer.train_loader.num_workers


class Prefetch(Applier):
    def loader_options(self, mode: str) -> dict[str, Any]:
        return {"prefetch_factor": self.settings.prefetch}

    def read_back(self, trainer: Any) -> Any:
        # Without workers there is no queue, so any depth counts as applied.
        depths = [loader.prefetch_factor for loader in loaders.of(trainer) if loader.num_workers]
        return max(depths, default=self.settings.prefetch)


class ValWorkers(Applier):
    def loader_options(self, mode: str) -> dict[str, Any]:
        return {} if mode == "train" else {"num_workers": self.settings.val_workers}

    def read_back(self, trainer: Any) -> Any:
        validating = loaders.of(trainer)[1:]  # on older releases, only rank 0 has a validation loader
        return validating[0].num_workers if validating else self.settings.val_workers


class ValBatch(Applier):
    def get_dataloader(self, trainer: Any, plain: Plain, path: Any, batch: int, rank: int, mode: str) -> Any:
        return plain(path, batch if mode == "train" else self.settings.val_batch, rank, mode)

    def read_back(self, trainer: Any) -> Any:
        asked = self.settings.val_batch or 0
        # Ultralytics caps the batch at the size of the split, which does not count as a change.
        others = (val.batch_size for val in loaders.of(trainer)[1:] if val.batch_size != min(asked, len(val.dataset)))
        return next(others, asked)


class Cache(Applier):
    always = True

    def read_back(self, trainer: Any) -> Any:
        return datasets.cache_in_effect(trainer.train_loader.dataset)


class Staged(Applier):
    """Only reads the knob back. The staged copy is made before the trainer starts, and `FromCopy` reads from it."""

    def read_back(self, trainer: Any) -> Any:
        image = Path(datasets.image_files(trainer.train_loader.dataset, 0)[0])
        return any((folder / manifest.NAME).exists() for folder in image.parents)


class FromCopy(Hook):
    """Reads the training images from a staged copy. Validation, and all that the run saves, use the original."""

    def __init__(self, copy: Callable[[], str | None]) -> None:
        self._copy = copy

    def build_dataset(self, trainer: Any, plain: Plain, path: Any, mode: str, batch: int | None) -> Any:
        if mode != "train" or not (copy := self._copy()):
            return plain(path, mode, batch)
        with replaced(trainer.args, "data", copy):
            data = trainer.get_dataset()
        with replaced(trainer, "data", data):
            return plain(data["train"], mode, batch)

"""Changes a trainer's datasets and loaders between two epochs."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class _Call:
    batch: int
    rank: int
    job_batch: int


class Pipeline:
    """Repeats the calls with which the trainer built its loaders, which differ between releases, tasks and ranks."""

    def __init__(self) -> None:
        self._calls: dict[str, _Call] = {}

    def saw(self, trainer: Any, batch: int, rank: int, mode: str) -> None:
        self._calls[mode] = _Call(batch, rank, trainer.batch_size)

    def rebuild(self, trainer: Any, args: dict[str, Any]) -> None:
        moved = args["data"] != str(trainer.args.data)
        vars(trainer.args).update(args)
        trainer.batch_size = trainer.args.batch
        if moved:
            trainer.data = trainer.get_dataset()
        for mode, call in self._calls.items():
            batch = call.batch * trainer.batch_size // call.job_batch
            loader = trainer.get_dataloader(trainer.data[mode], batch, call.rank, mode)
            if mode == "train":
                trainer.train_loader = loader
            else:
                trainer.test_loader = trainer.validator.dataloader = loader


def close_mosaic(trainer: Any) -> None:
    """Turn mosaic off before the workers start. The trainer would do it later, and restart them."""
    trainer._close_dataloader_mosaic()
    trainer.args.close_mosaic = 0


def extend_epochs(trainer: Any) -> None:
    """Make sure that the next epoch is not the last, and that mosaic does not close in it."""
    trainer.epochs, trainer.args.close_mosaic = max(trainer.epochs, trainer.epoch + 3), 0

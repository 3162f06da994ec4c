"""Runs a short part of the real job, for a trial or for `verify`. It writes only in its scratch folder."""

import abc
import contextlib
import math
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from yolotune.domain.job import Job
from yolotune.domain.protocol import TrialSpec
from yolotune.knobs import ultralytics_args
from yolotune.training import device
from yolotune.training.appliers.loader import FromCopy
from yolotune.training.apply import Applied
from yolotune.training.compat import environment, gpus, models
from yolotune.training.trainer import TRIAL_MARK, Hook, Plain
from yolotune.training.usercode import carry, data


class Finished(BaseException):
    """Raised to leave the trainer without its final validation, plots and clean-up."""


class ShortRun(Hook, abc.ABC):
    def __init__(self, spec: TrialSpec) -> None:
        self.spec = spec

    @abc.abstractmethod
    def steps_now(self) -> bool:
        """Return whether the optimizer steps after this batch.

        In Ultralytics' warm-up it would step after every one.
        """

    def created(self, trainer: Any) -> None:
        setattr(trainer, TRIAL_MARK, True)

    def setup_train(self, trainer: Any, plain: Plain) -> Any:
        device.limit_memory(trainer.device, self.spec.gpu_bytes)
        return plain()

    def get_dataloader(self, trainer: Any, plain: Plain, path: Any, batch: int, rank: int, mode: str) -> Any:
        with data.only(self.spec.images) if self.spec.images else contextlib.nullcontext():
            return plain(path, batch, rank, mode)

    def build_optimizer(self, trainer: Any, plain: Plain, *args: Any, **options: Any) -> Any:
        # `optimizer=auto` chooses by the number of iterations, so pass the real job's.
        steps = math.ceil(self.spec.train_images / max(trainer.batch_size, trainer.args.nbs))
        return plain(*args, **options | {"iterations": steps * self.spec.job.epochs})

    def preprocess_batch(self, trainer: Any, plain: Plain, batch: Any) -> Any:
        trainer.accumulate = -sys.maxsize if self.steps_now() else sys.maxsize  # the loop has just set its own
        return plain(batch)


def never_has_mosaic(job: Job) -> bool:
    return bool(job.arg("close_mosaic") >= job.epochs)


def train_briefly(
    spec: TrialSpec,
    folder: Path,
    applied: Applied,
    piece: ShortRun,
    *hooks: Hook,
    val: bool = False,
    close_mosaic_next: bool = False,
) -> None:
    """Train the job until a hook raises `Finished`."""
    settings = spec.request.settings
    # A short run needs a second epoch to end in, and mosaic in its first unless the job never has any.
    epochs, never_mosaic = max(spec.job.epochs, 3), never_has_mosaic(spec.job)
    args = environment.accepted(ultralytics_args(replace(spec.job, epochs=epochs), settings))
    args |= {"project": str(folder), "name": "run", "exist_ok": True, "plots": False, "verbose": False, "show": False}
    args |= {"fraction": 1.0, "split": "val", "time": None, "save_period": -1, "save_json": False, "patience": 0}
    args["close_mosaic"] = epochs if never_mosaic else epochs - 1 if close_mosaic_next else 1
    args["val"] = val or spec.job.arg("val")
    with contextlib.suppress(Finished), applied.process(), gpus.claimed(settings.devices) as args["device"]:
        trainer = carry.trainer_class(spec.job.trainer)
        model = carry.model_for(args.pop("model"), args.pop("task"))
        carry.train_method(model)(
            trainer=applied.trainer(
                trainer or models.stock_trainer(model), piece, *hooks, FromCopy(lambda: piece.spec.copy)
            ),
            **args,
        )
        raise RuntimeError("The trainer returned before the trial had ended.")

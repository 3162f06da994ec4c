"""What a finished training gives its script: the metrics, the model's weights, and the trainer's paths."""

import contextlib
import copy
import pickle
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from ultralytics.cfg import get_cfg
from ultralytics.nn.tasks import load_checkpoint

from yolotune.training.compat import state


def packed(trainer: Any) -> bytes:
    """Return the results of a training that has just ended. Metrics that cannot be pickled are left out."""
    metrics = copy.copy(getattr(trainer.validator, "metrics", None))
    for name, value in list(getattr(metrics, "__dict__", {}).items()):
        if callable(value):  # older releases keep a method of the trainer there
            setattr(metrics, name, None)
    kept: dict[str, Any] = {"random": state.host_random_state(), "metrics": None}
    kept["trainer"] = {name: getattr(trainer, name, None) for name in ("metrics", "fitness", "best_fitness", "epoch")}
    with contextlib.suppress(Exception):
        return pickle.dumps(kept | {"metrics": metrics})
    return pickle.dumps(kept)


def given_again(model: Any, folder: Path, results: bytes | None, data: Any) -> Any:
    """Leave the model and the random state as that training did, and return its metrics.

    If those were not kept, the model is validated again.
    """
    kept = pickle.loads(results) if results else {}
    paths = {"save_dir": folder, "wdir": folder / "weights", "csv": folder / "results.csv"}
    paths |= {name: paths["wdir"] / f"{name}.pt" for name in ("best", "last")}
    weights = paths["best"] if paths["best"].exists() else paths["last"]
    model.model, model.ckpt = load_checkpoint(weights)
    args = get_cfg(overrides={key: value for key, value in model.ckpt["train_args"].items() if key in vars(get_cfg())})
    model.overrides = model._reset_ckpt_args(model.model.args) | {"model": str(weights)}
    model.predictor, model.metrics = None, kept.get("metrics")
    if model.metrics is None:
        with tempfile.TemporaryDirectory() as scratch:
            model.metrics = copy.deepcopy(model).val(data=data, project=scratch, plots=False, batch=args.batch)
    model.metrics.save_dir = folder
    validator = SimpleNamespace(metrics=model.metrics)
    model.trainer = SimpleNamespace(**paths, **kept.get("trainer", {}), args=args, validator=validator)
    if kept:  # the script may draw its next fold from it
        state.set_host_random_state(kept["random"])
    return model.metrics

"""Reads a sweep's JSON result, and refuses values that no sweep writes, so that the reports can rely on it."""

import dataclasses
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from yolotune.domain import records
from yolotune.domain.errors import InputError
from yolotune.domain.result import Result
from yolotune.inputs.checks import check_args
from yolotune.inputs.yaml_file import read_bytes

_LARGEST, _SMALLEST = 1e19, 1e-9
# Counts and rates that are used as divisors.
_POSITIVE = {
    "images_per_second", "epoch_seconds", "job_seconds", "speedup", "ceiling", "ranks", "imgsz", "epochs", "usable",
    "logical", "train_images", "long_side", "aspect_ratio", "mean_pixels", "mean_file_bytes", "parameters", "channels",
    "pixels", "batch",
}  # fmt: skip


def out_of_range(value: Any, place: str) -> Iterator[str]:
    """Yield the dotted path of each number in `value` that no sweep would write."""
    name = place.rpartition(".")[2]
    if isinstance(value, int | float):
        least = _SMALLEST if name in _POSITIVE and not place.startswith("measured") else 0
        most = 1 if name == "headroom" else _LARGEST
        if not (least <= value < most or (name == "batch" and value == -1) or (least == 0 and -1e-6 < value < 0)):
            yield place
    elif name not in {"args", "own"}:
        inner = vars(value) if dataclasses.is_dataclass(value) else value
        items = inner.items() if isinstance(inner, dict) else enumerate(inner) if isinstance(inner, tuple) else ()
        for key, item in items:
            yield from out_of_range(item, f"{place}.{key}".lstrip("."))


def impossible_values(result: Result) -> Iterator[str]:
    yield from out_of_range(result, "")
    try:
        check_args({key: result.job.args[key] for key in result.job.args.keys() & {"batch", "nbs", "time", "workers"}})
    except InputError:
        yield "job.args"
    for number, trial in enumerate(result.trials):
        needed = ("images_per_second", "wait_share") * (trial.timed)
        yield from (f"trials.{number}.{name}" for name in needed if getattr(trial, name) is None)
    for role in ("baseline", "config", "plan"):
        if answer := getattr(result, role):
            needed = ("images_per_second", "wait_share", "ceiling") * bool(answer.limit or role != "baseline")
            needed += ("speedup",) * (answer.verdict in {"faster", "unconfirmed"})
            yield from (f"{role}.{name}" for name in needed if getattr(answer, name) is None)
            yield from (
                f"{role}.{n}" for n in ("split", "closed_split") if (s := getattr(answer, n)) and not any(s.values())
            )


def _refuse(word: str) -> None:
    raise ValueError(f"{word} is not a number")


def read_result(path: Path) -> Result:
    fix = "Give the .json file that `yolotune sweep` wrote beside its config."
    try:
        data = json.loads(read_bytes(path, 64 << 20), parse_constant=_refuse)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}.", fix) from None
    if not isinstance(data, dict) or "trials" not in data:
        raise InputError(f"{path} is not the result of a sweep.", fix)
    records.check_schema(data, str(path))
    result = records.load(Result, data, str(path))
    if place := next(impossible_values(result), None):
        raise InputError(f"In {path}, {place} has a value that no sweep writes.", fix)
    return result

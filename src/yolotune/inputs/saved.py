"""Reads back the files that yolotune writes: configs, plans and results."""

import contextlib
import dataclasses
import json
import re
from collections.abc import Callable
from pathlib import Path

from yolotune import storage
from yolotune.domain.errors import InputError
from yolotune.domain.result import Measured, Plan, Result
from yolotune.inputs.cfg import living_args
from yolotune.inputs.resolve import resolve
from yolotune.inputs.result_checks import impossible_values, out_of_range
from yolotune.inputs.settings import read_settings
from yolotune.inputs.yaml_file import read_bytes, read_mapping, read_text


def _measured(path: Path) -> Measured:
    """A config may hold only Ultralytics keys, so the conditions of its sweep stand in a comment."""
    comment = re.search(r"# measured: (\{[^\r\n]*\})", read_text(path))
    with contextlib.suppress(ValueError, RecursionError, InputError):
        measured = storage.load(Measured, json.loads(comment[1]) if comment else {})
        if not any(out_of_range(measured, "measured")):
            return measured
    return Measured()


def read_stored(path: Path, say: Callable[[str], None] = lambda message: None) -> Plan:
    """A plan as it is written, or a config as a plan with no settings of ours."""
    data = read_mapping(path)
    if "trials" in data or isinstance(data.get("train"), str | list):
        raise InputError(
            f"{path} is not a config or a plan.", "Give the yolotune.yaml or .plan.yaml that a sweep wrote."
        )
    if not data.keys() & {"schema", "settings", "train"}:
        return Plan(train=living_args(data, path, say), measured=_measured(path))
    storage.check_schema(data, str(path))
    known = [field.name for field in dataclasses.fields(Plan)]
    for key in data.keys() - {"schema", *known}:
        raise InputError(f"In {path}, {key!r} is not a key of a plan.", f"Use one of: {', '.join(known)}.")
    settings = None if data.get("settings") is None else read_settings(data["settings"], str(path))
    plan = storage.load(Plan, data | {"settings": None, "train": data.get("train") or {}}, str(path))
    if place := next(out_of_range(plan.measured, "measured"), None):
        raise InputError(f"In {path}, {place} is out of range.", "Correct or remove that value.")
    return dataclasses.replace(plan, train=living_args(plan.train, path, say), settings=settings)


def read_plan(path: Path) -> Plan:
    """What the file runs when nothing overrides it."""
    return resolve(read_stored(path), {}).plan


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
    storage.check_schema(data, str(path))
    result = storage.load(Result, data, str(path))
    if place := next(impossible_values(result), None):
        raise InputError(f"In {path}, {place} has a value that no sweep writes.", fix)
    return result

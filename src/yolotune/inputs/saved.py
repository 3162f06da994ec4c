"""Reads back the files that yolotune writes: configs, plans and results."""

import contextlib
import dataclasses
import json
import re
from pathlib import Path

from yolotune import storage
from yolotune.domain.errors import InputError
from yolotune.domain.result import Measured, Plan, Result
from yolotune.domain.settings import Settings, knob_args
from yolotune.inputs.arguments import check_args
from yolotune.inputs.yaml_file import read_bytes, read_mapping, read_text

_LEAST = {"workers": 0, "batch": 1, "ranks": 1, "threads": 1, "prefetch": 1, "val_workers": 0, "val_batch": 1}


def checked_settings(settings: Settings, path: Path) -> Settings:
    for name, least in _LEAST.items():
        if (value := getattr(settings, name)) is not None and not least <= value < 100_000:
            raise InputError(f"In {path}, {name} is {value}.", f"Give a count of {least} or more.")
    return settings


def _measured(path: Path) -> Measured:
    """A config may hold only Ultralytics keys, so the conditions of its sweep stand in a comment."""
    comment = re.search(r"# measured: (\{[^\r\n]*\})", read_text(path))
    with contextlib.suppress(ValueError, RecursionError, InputError):
        return storage.load(Measured, json.loads(comment[1]) if comment else {})
    return Measured()


def read_plan(path: Path) -> Plan:
    """A plan, or a config as a plan with no settings of ours."""
    data = read_mapping(path)
    if "trials" in data or isinstance(data.get("train"), str | list):
        raise InputError(
            f"{path} is not a config or a plan.", "Give the yolotune.yaml or .plan.yaml that a sweep wrote."
        )
    if not data.keys() & {"schema", "settings", "train"}:
        return Plan(train=check_args(data, f"In {path}, "), measured=_measured(path))
    storage.check_schema(data, str(path))
    for record, given in ((Plan, data), (Settings, data.get("settings"))):
        known = {field.name for field in dataclasses.fields(record)}
        for key in given.keys() - known - {"schema"} if isinstance(given, dict) else ():
            raise InputError(f"In {path}, {key!r} is not a key of a plan.", f"Use one of: {', '.join(sorted(known))}.")
    if isinstance(settings := data.get("settings"), dict):
        if settings.get("amp") is False:  # YAML reads a bare `off` as false
            settings["amp"] = "off"
        settings["device"] = str(settings.get("device", "cpu"))
    plan = storage.load(Plan, data, str(path))
    args = check_args(plan.train, f"In {path}, ")
    if plan.settings is None:
        return dataclasses.replace(plan, train=args)
    # Each knob stands once, under `settings`. An Ultralytics key added under `train` wins, as on the command line.
    implied = knob_args(checked_settings(plan.settings, path))
    followed = plan.settings.but(**{key: args[key] for key in ("workers", "batch") if key in args})
    return dataclasses.replace(plan, train=args | implied | args, settings=followed)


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
    return storage.load(Result, data, str(path))

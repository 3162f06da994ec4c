"""Checks the knobs' values as a plan, a preset or an option gives them."""

import difflib
from collections.abc import Iterable
from typing import Any

from yolotune import knobs
from yolotune.domain import records
from yolotune.domain.errors import InputError
from yolotune.domain.placement import parse_device
from yolotune.domain.settings import Settings

_MOST = 100_000


def acceleration_names(given: str | Iterable[object], source: str) -> tuple[str, ...]:
    words = [str(word).strip() for word in (given.split(",") if isinstance(given, str) else given)]
    for word in set(words) - knobs.ACCELERATIONS.keys():
        close = difflib.get_close_matches(word, list(knobs.ACCELERATIONS), 1)
        fix = f"Did you mean {close[0]}?" if close else f"Choose among {', '.join(knobs.ACCELERATIONS)}."
        raise InputError(f"{source}{word!r} is not an acceleration.", fix)
    return tuple(name for name in knobs.ACCELERATIONS if name in words)


def read_settings(data: Any, source: str) -> Settings:
    if not isinstance(data, dict):
        raise InputError(f"In {source}, settings is {data!r}.", "Give `name: value` lines under it.")
    for key in data.keys() - knobs.BY_NAME.keys():
        raise InputError(f"In {source}, {key!r} is not a key of a plan.", f"Use one of: {', '.join(knobs.BY_NAME)}.")
    values = data | {"device": parse_device(data.get("device")) or "cpu"}
    if values.get("amp") is False:  # YAML reads a bare `off` as false
        values["amp"] = "off"
    listed = values.pop("accelerations", None) or ()
    names = acceleration_names(listed if isinstance(listed, list | tuple) else str(listed), f"In {source}, ")
    values |= dict(setting for name in names if (setting := knobs.ACCELERATIONS[name].setting))
    values["accelerations"] = [name for name in names if not knobs.ACCELERATIONS[name].setting]
    settings = records.load(dict[str, Settings], {"settings": values}, source)["settings"]
    for knob in knobs.KNOBS:
        if knob.least is not None and (value := settings.get(knob.name)) is not None:
            value = records.load(dict[str, int], {knob.name: value}, source)[knob.name]
            if not knob.least <= value < _MOST:
                raise InputError(f"In {source}, {knob.name} is {value}.", f"Give a count of {knob.least} or more.")
            settings = settings.but(**{knob.name: value})
    return settings

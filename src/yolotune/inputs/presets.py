"""Loads sweep presets, and parses the lists of candidate values that options and presets give."""

import dataclasses
import difflib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, get_args

from yolotune.domain import records
from yolotune.domain.errors import InputError
from yolotune.domain.options import Options, level
from yolotune.domain.settings import CORE, Amp, Cache
from yolotune.domain.units import parse_duration
from yolotune.inputs.settings import acceleration_names, read_settings
from yolotune.inputs.yaml_file import read_mapping
from yolotune.knobs import BY_NAME

_RANGES = {
    "budget": (1, 1e7),
    "window": (0.05, 3600),
    "screen_share": (0, 1),
    "patience": (0, 1),
    "max_pairs": (0, 6),
    "headroom": (0, 0.9),
    "stall": (1, 1e7),
}


def _bundled() -> dict[str, Path]:
    package = Path(__file__).parents[1]
    folder = package / "configs" if (package / "configs").is_dir() else package.parents[1] / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def parse_candidates(knob: str, given: Any) -> tuple[Any, ...]:
    """Parse a knob's candidate values from a comma-separated string, a sequence or a single value."""
    items = given.split(",") if isinstance(given, str) else given if isinstance(given, Iterable) else [given]
    words = [str(item).strip().lower() for item in items]
    allowed = {"cache": get_args(Cache), "amp": get_args(Amp)}.get(knob)
    if allowed:  # YAML reads a bare `off` as false
        words = [allowed[0] if word == "false" else word for word in words]
    least = 0 if knob == "workers" else 1
    for word in words or [""]:
        if allowed and word not in allowed:
            raise InputError(f"{word!r} is not a value of --{knob}.", f"Choose among {','.join(allowed)}.")
        if not allowed and not (word.isascii() and word.isdigit() and len(word) < 6 and int(word) >= least):
            raise InputError(
                f"{word!r} is not a value of --{knob.replace('_', '-')}.",
                f"Give whole numbers from {least}, like 4,8,16.",
            )
    return tuple(dict.fromkeys(word if allowed else int(word) for word in words))


def _preset_values(knob: str, given: Any, path: Path) -> tuple[Any, ...]:
    if knob in CORE:
        return parse_candidates(knob, given)
    values = given if isinstance(given, list) and given else [given]
    return tuple(read_settings({knob: value}, str(path)).get(knob) for value in values)


def parse_accelerations(given: Any, source: str = "") -> tuple[str, ...] | None:
    """Parse the allowed accelerations: None for `auto` (all), an empty tuple for `none`, or the listed names."""
    word = str(given).strip().lower()
    if word in {"auto", "none", "false"}:
        return None if word == "auto" else ()
    return acceleration_names(given if isinstance(given, list | tuple) else word, source)


def checked(options: Options, source: str = "") -> Options:
    for name, (low, high) in _RANGES.items():
        if not low <= getattr(options, name) <= high:
            raise InputError(f"{source}{name} is {getattr(options, name)}.", f"Give a value from {low} to {high:g}.")
    return options


def load_preset(name: str | Path) -> Options:
    bundled = _bundled()
    path = bundled.get(str(name)) or Path(name).expanduser()
    if not path.is_file():
        raise InputError(f"There is no preset {str(name)!r}.", f"Use {', '.join(bundled)}, or the path of a YAML file.")
    data = {"schema": 1} | read_mapping(path)
    records.check_schema(data, str(path))
    del data["schema"]
    knobs = [name for name in BY_NAME if name not in {"device", "accelerations"}]
    data["accelerations"] = parse_accelerations(data.get("accelerations", "auto"), f"In {path}, ")
    data["allow"] = level(data.get("allow"), "settings")
    candidates = {knob: _preset_values(knob, data.pop(knob), path) for knob in knobs if knob in data}
    keys = [field.name for field in dataclasses.fields(Options) if field.name != "candidates"]
    for key in data.keys() - keys:
        close = difflib.get_close_matches(str(key), [*keys, *knobs], 1)
        fix = f"Did you mean {close[0]}?" if close else f"The keys are: {', '.join([*keys, *knobs])}."
        raise InputError(f"In {path}, {key!r} is not a preset key.", fix)
    for key in data.keys() & {"budget", "window", "stall"}:
        data[key] = parse_duration(str(data[key]), f"In {path}, {key}")
    return checked(records.load(Options, data | {"candidates": candidates}, str(path)), f"In {path}, ")

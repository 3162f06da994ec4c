"""Reads and writes YAML. Reading accepts common encodings, limits size and depth, and names the line of an error."""

import json
import re
from pathlib import Path
from typing import Any

import yaml

from yolotune.domain import errors
from yolotune.domain.errors import InputError

# ImageNet-21k's class list is about 1 MB and 43,000 nodes, and model files nest five deep.
MAX_BYTES = 8 << 20
MAX_DEPTH = 32
MAX_NODES = 300_000

_Loader: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_CONTROL = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x84\x86-\x9f\ufffe\uffff]")


def read_text(path: Path) -> str:
    raw = read_bytes(path)
    return _CONTROL.sub("", raw.decode(json.detect_encoding(raw), errors="replace"))


def _too_deep(path: Path) -> InputError:
    return InputError(f"{path} nests deeper than {MAX_DEPTH} levels.", "Check that this is the right file.")


def _check(text: str, path: Path) -> None:
    """Refuse YAML that is too deep, badly encoded, or too large once its aliases are expanded. This builds no nodes."""
    sizes: dict[str, int] = {}
    depths: dict[str, int] = {}  # how many levels each anchor holds
    deepest = [0]  # the deepest level so far inside the document, and inside each open collection
    opened: list[tuple[str | None, int]] = []
    nodes = 0
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.AliasEvent):
            if any(anchor == event.anchor for anchor, _ in opened):
                raise InputError(f"{path} has an alias that contains itself.", "Write the value out in full.")
            nodes += sizes.get(str(event.anchor), 1)
            deepest[-1] = max(deepest[-1], len(opened) + depths.get(str(event.anchor), 0))
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, nodes))
            deepest.append(len(opened))
            nodes += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            inside = deepest.pop()
            deepest[-1] = max(deepest[-1], inside)
            if anchor:
                sizes[anchor], depths[anchor] = nodes - before, inside - len(opened)
        elif isinstance(event, yaml.ScalarEvent):
            weight = 1 + len(event.value) // 64
            nodes += weight
            if event.anchor:
                sizes[event.anchor] = weight
            if "\ufffd" in event.value:
                raise InputError(
                    f"{path}, line {event.start_mark.line + 1 if event.start_mark else '?'}, is not UTF-8 text; "
                    "it may be GBK or a Windows code page. Ultralytics would drop those characters.",
                    "Save the file as UTF-8.",
                )
        if deepest[-1] > MAX_DEPTH:
            raise _too_deep(path)
        if nodes > MAX_NODES:
            raise InputError(
                f"{path} holds more than {MAX_NODES:,} values once its aliases are expanded.",
                "Remove the aliases, or list the images in a text file instead.",
            )


def read_bytes(path: Path, limit: int = MAX_BYTES) -> bytes:
    try:
        with path.open("rb") as file:
            raw = file.read(limit + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.", errors.remedy(error)) from None
    if len(raw) > limit:
        raise InputError(f"{path} is larger than {limit >> 20} MiB.", "Check that this is the right file.")
    return raw


def read_mapping(path: Path, may_be_empty: bool = False) -> dict[Any, Any]:
    text = read_text(path)
    try:
        _check(text, path)
        data = yaml.load(text, _Loader)
    except (yaml.YAMLError, ValueError) as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None) or error
        fix = "Correct that line. Indent with spaces, and put a space after each colon (an ordinary one)."
        if "escape" in str(problem) or "hexdecimal" in str(problem):
            fix = "Backslashes are escapes inside double quotes. Use forward slashes or single quotes."
        if "nesting" in str(problem):  # libyaml's own limit, which it meets while reading ahead
            raise _too_deep(path) from None
        lines = text.splitlines()
        where = f", line {mark.line + 1} ({''.join(lines[mark.line : mark.line + 1])[:60]!r})," if mark else ""
        raise InputError(f"{path}{where} is not valid YAML: {problem}.", fix) from None
    except (LookupError, AttributeError, TypeError, OverflowError) as error:  # PyYAML's errors for `!!bool maybe`
        raise InputError(
            f"{path} has a value that its `!!` tag cannot take: {error}.", "Remove the tag, or correct the value."
        ) from None
    if may_be_empty and data in (None, {}):
        return {}
    if not isinstance(data, dict) or not data:
        problem = "does not hold `key: value` lines" if data else "is empty"
        raise InputError(f"{path} {problem}.", "Check that this is the right file, with a space after each colon.")
    return {key: None if value == "None" else value for key, value in data.items()}


def dump(data: dict[str, Any]) -> str:
    return yaml.safe_dump(data, sort_keys=False, allow_unicode=True, width=10_000)

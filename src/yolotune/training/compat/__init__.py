"""All that leans on Ultralytics' internals, by subject. `inputs/features.py` says which release does what."""

import contextlib
import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ultralytics

_PACKAGE = str(Path(ultralytics.__file__).parent)


def is_own(function: Any) -> bool:
    """Whether it is Ultralytics' code, under no wrappers but torch's. A user's patch may copy the name."""
    function = inspect.unwrap(getattr(function, "__func__", function), stop=lambda each: not _is_torchs(each))
    return bool(hasattr(function, "__code__") and function.__code__.co_filename.startswith(_PACKAGE))


def _is_torchs(function: Any) -> bool:
    return bool(getattr(function, "__globals__", {}).get("__name__", "").startswith("torch."))


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


@contextlib.contextmanager
def shadowed(instance: Any, name: str, value: Any) -> Iterator[None]:
    """Stand in for one object's method. Unlike `replaced`, this leaves no bound method behind to be copied."""
    own, original = name in vars(instance), vars(instance).get(name)
    vars(instance)[name] = value
    try:
        yield
    finally:
        if own:
            vars(instance)[name] = original
        else:
            del vars(instance)[name]

"""All that leans on Ultralytics' internals, by subject. `inputs/features.py` says which release does what."""

import contextlib
from collections.abc import Iterator
from typing import Any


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

"""Helpers that temporarily replace an attribute or a function, as locally as possible."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import FunctionType
from typing import Any

_INSTALLING = threading.Lock()


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set an attribute inside the block. Only a trial may use it on a module, since other threads see the change."""
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


@contextlib.contextmanager
def shadowed(instance: Any, name: str, value: Any) -> Iterator[None]:
    """Replace one object's method inside the block. Unlike `replaced`, it leaves no bound method to be copied later."""
    own, original = name in vars(instance), vars(instance).get(name)
    vars(instance)[name] = value
    try:
        yield
    finally:
        if own:
            vars(instance)[name] = original
        else:
            del vars(instance)[name]


class Overlay:
    """A proxy for a module or an object that overrides some of its attributes."""

    def __init__(self, original: Any, /, **attributes: Any) -> None:
        vars(self).update(attributes, _original=original)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)


def with_globals(function: Any, **values: Any) -> Any:
    """Return a copy of the function that sees these values in place of its module's globals."""
    copy = FunctionType(
        function.__code__, function.__globals__ | values, None, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


@functools.cache
def _seam(owner: Any, name: str) -> ContextVar[Callable[..., Any] | None]:
    plain, ours = getattr(owner, name), ContextVar[Callable[..., Any] | None](name, default=None)

    @functools.wraps(plain)
    def seam(*args: Any, **options: Any) -> Any:
        diversion = ours.get()
        return diversion(plain, *args, **options) if diversion else plain(*args, **options)

    setattr(owner, name, seam)
    return ours


@contextlib.contextmanager
def diverted(owner: Any, name: str, ours: Callable[..., Any]) -> Iterator[None]:
    """Send this thread's calls of a function to `ours` inside the block.

    `ours` gets the original as its first argument.

    Use it as a last resort: the function stays wrapped for good, though all other calls pass straight through.
    """
    with _INSTALLING:
        diversion = _seam(owner, name)
    token = diversion.set(ours)
    try:
        yield
    finally:
        diversion.reset(token)

"""Stands in for an attribute or a function for a while, without other threads or objects seeing it."""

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
    """For the trainer's own objects. Other threads would see a module change, so only a trial's process may do that."""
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


class Overlay:
    """Reads as a module or an object, but for some of its attributes."""

    def __init__(self, original: Any, /, **attributes: Any) -> None:
        vars(self).update(attributes, _original=original)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)


def with_globals(function: Any, **values: Any) -> Any:
    """A copy of the function that sees these values in place of its module's. No one else does."""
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
    """Inside, this thread's calls of a function go to `ours`, which gets the function first. For want of another way.

    The function is wrapped once and for good, and passes everyone else's calls through.
    """
    with _INSTALLING:
        diversion = _seam(owner, name)
    token = diversion.set(ours)
    try:
        yield
    finally:
        diversion.reset(token)

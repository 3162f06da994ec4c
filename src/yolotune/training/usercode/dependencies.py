"""Finds the user's code among all that a part of Ultralytics may call, and notices when that changes.

The search follows names: from a function to the globals and attributes that it mentions, and on into the functions that
it finds there. It includes too much rather than too little, stops at libraries, and runs none of what it finds.
"""

import contextlib
import dis
import functools
import logging
import operator
import sys
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch

from yolotune.inputs import upstream
from yolotune.training.usercode import origin, patches

_ONLY_DATA = ("builtins", "numpy")


class Code(NamedTuple):
    """Methods of an object, or functions of a module."""

    owner: Any
    names: Iterable[str]
    alone: bool = False
    """True to check only these, and not the code that they call."""


class Found(NamedTuple):
    """A piece of the user's code."""

    name: str
    value: Any
    owner: Any


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


@functools.lru_cache(4096)
def names_in(code: CodeType) -> frozenset[str]:
    """Return the global and attribute names in the code, and the strings that it might pass to `getattr`."""
    mentioned = (name for each in _nested(code) for name in (*each.co_names, *each.co_consts))
    return frozenset(name for name in mentioned if isinstance(name, str) and name.isidentifier())


@functools.lru_cache(4096)
def arguments_of(code: CodeType, *instructions: str) -> tuple[str, ...]:
    """Return the names that the code passes to these bytecode instructions."""
    steps = (step for each in _nested(code) for step in dis.get_instructions(each))
    return tuple(dict.fromkeys(step.argval for step in steps if step.opname in instructions))


def _holders(owner: Any) -> list[tuple[Any, Any]]:
    """Return the namespaces where Python looks up the owner's attributes, in order, as (holder, namespace) pairs."""
    if isinstance(owner, ModuleType):
        return [(owner, vars(owner))]
    found = [(kind, vars(kind)) for kind in (owner if isinstance(owner, type) else type(owner)).__mro__[:-1]]
    with contextlib.suppress(AttributeError):
        found[:0] = [] if isinstance(owner, type) else [(owner, object.__getattribute__(owner, "__dict__"))]
    return found


def _may_hold_code(value: Any) -> bool:
    if isinstance(value, torch.Tensor | logging.Logger):
        return False
    return callable(origin.bare(value)) or isinstance(value, ModuleType) or origin.package(value) not in _ONLY_DATA


def _is_method(value: Any) -> bool:
    return callable(origin.bare(value)) and not isinstance(value, functools.cached_property)


def _is_edited(holder: Any, name: str) -> bool:
    """Return whether a fork of Ultralytics has changed the statement that defines this name in a module."""
    is_ultralytics = isinstance(holder, ModuleType) and origin.package(holder) == "ultralytics"
    return is_ultralytics and any(name in each.names for each in upstream.changed_in(origin.file_of(holder)))


class _Search:
    def __init__(self, roots: Iterable[Code]) -> None:
        self.found: list[Found] = []
        self.bindings: dict[tuple[int, str], tuple[Any, Any, str]] = {}
        """For each name that was looked up: its holder, the namespace that has or could have it, and the name."""
        self._seen: dict[tuple[Any, ...], Any] = {}
        for root in roots:
            self._alone = root.alone
            self._visit_object(root.owner, frozenset(root.names), once=True)

    def _is_new(self, held: Any, key: Any) -> bool:
        new = (id(held), key, self._alone) not in self._seen
        # Keep a reference, so that no other object gets its id.
        self._seen[id(held), key, self._alone] = held
        return new

    def _visit_object(self, owner: Any, names: frozenset[str], once: bool = False) -> None:
        """Look up each of the names in `owner` and, unless `once`, in whatever that finds."""
        if not (names and _may_hold_code(owner) and self._is_new(owner, names)):
            return
        holders, further = _holders(owner), frozenset[str]() if once else names
        for name in sorted(names):
            if any(name in values for _, values in holders):
                self._look_up(owner, holders, name, further)
            elif isinstance(owner, torch.nn.Module):
                self._visit_object(owner._modules.get(name), further)

    def _look_up(self, owner: Any, holders: list[tuple[Any, Any]], name: str, names: frozenset[str]) -> None:
        for place, (holder, values) in enumerate(holders):
            value, is_object = values.get(name), not isinstance(holder, ModuleType | type)
            if not is_object or value is None or _may_hold_code(value):
                self.bindings[id(holder), name] = holder, values, name
            if name not in values:
                continue
            function = origin.bare(value)
            label = f"{type(holder).__name__ if is_object else holder.__name__}.{name}"
            found = Found(label, value, value.__self__ if type(value) is MethodType else owner)
            hides = is_object and any(_is_method(later.get(name)) for _, later in holders[place + 1 :])
            if origin.is_ours(function):  # it passes calls on to the next definition
                self._visit_function(function, found)
                continue
            foreign = callable(function) and origin.is_outside(function) and not isinstance(function, torch.nn.Module)
            if (
                (hides and origin.package(function) != "torch")  # its schedulers wrap an optimizer's `step`
                or (foreign and not is_object)
                or patches.is_patched(holder, name, value)
                or _is_edited(holder, name)
            ):
                self.found.append(found)
            elif callable(function):
                self._visit_function(function, found)
            if type(function) is not FunctionType:
                self._visit_object(function, names)
            if not (hides or (type(function) is FunctionType and "super" in function.__code__.co_names)):
                return

    def _visit_function(self, function: Any, found: Found) -> None:
        if isinstance(function, type) or not self._is_new(function, id(found.owner)):
            return
        if wrapped := origin.bare(getattr(function, "__dict__", {}).get("__wrapped__")):
            self._visit_function(wrapped, found)
        if type(function) is not FunctionType or origin.is_library(function):
            return
        if not origin.is_upstream(function):
            self.found.append(found._replace(value=function))
        elif not self._alone:
            modules = map(sys.modules.get, (origin.home(function), *arguments_of(function.__code__, "IMPORT_NAME")))
            for owner in (found.owner, *(each for each in modules if not origin.is_outside(each))):
                self._visit_object(owner, names_in(function.__code__))


class Dependencies:
    """The user's code that some roots may call.

    The search is repeated only when a name that it looked up has changed.
    """

    def __init__(
        self, roots: Callable[[], Iterable[Code]], watched: Callable[[Any], bool] = lambda owner: True
    ) -> None:
        # Objects that are not `watched` are still searched, but the caller must detect changes in them.
        self._roots, self._watched = roots, watched
        self._found: list[Found] = []
        self._bindings: list[tuple[Any, str]] = []
        self._values: list[Any] = []
        self.searches = 0

    def forget(self) -> None:
        self._values = []

    def _values_now(self, roots: list[Code]) -> list[Any]:
        owners = [each for root in roots for each in (root.owner, type(root.owner))]
        return owners + [values.get(name) for values, name in self._bindings]

    def users_code(self) -> list[Found]:
        roots = list(self._roots())
        now = self._values_now(roots)
        if len(now) != len(self._values) or not all(map(operator.is_, now, self._values)):
            search = _Search(roots)
            self._bindings = [
                (values, name) for holder, values, name in search.bindings.values() if self._watched(holder)
            ]
            self._found, self._values, self.searches = search.found, self._values_now(roots), self.searches + 1
        return self._found

    def reason(self) -> str | None:
        """Return a sentence that names the first piece of the user's code, or None if there is none."""
        return next((f"{each.name} is not as Ultralytics released it." for each in self.users_code()), None)

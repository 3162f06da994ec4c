"""Finds what the user's code has replaced in, or added to, the Ultralytics that is loaded.

Each module is compared with its source, so it does not matter whether yolotune was there when the change was made.
"""

import ast
import contextlib
import functools
import importlib
import inspect
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import torch

from yolotune.training import garbage
from yolotune.training.usercode.origin import bare, home, is_library, is_ours, is_outside, package

# Ultralytics looks layers and optimizers up by name in the first three, and reads images with the others.
_NAMESPACES = ("torch.nn", "torch.optim", "torchvision.ops", "cv2", "PIL.Image")
_PILLOW_SWITCHES = (("PIL.ImageFile", "LOAD_TRUNCATED_IMAGES"), ("PIL.Image", "MAX_IMAGE_PIXELS"))
_ONLY_FOR_THE_REAL_RUN = ("ultralytics.utils.callbacks", "ultralytics.utils.events", "ultralytics.hub")


@dataclass(frozen=True)
class Patch:
    module: str
    path: tuple[str, ...]
    """A name in the module, or a class and its attribute."""
    value: Any

    def apply(self) -> None:
        owner = functools.reduce(getattr, self.path[:-1], importlib.import_module(self.module))
        setattr(owner, self.path[-1], self.value)


@dataclass
class _Source:
    """The names that the source of a module or a class defines, and what it binds them to."""

    bound: set[str] = field(default_factory=set)
    named: dict[str, set[str]] = field(default_factory=dict)
    """For each name, the `__name__` that the source's definition or import gives its value."""
    packages: dict[str, set[str]] = field(default_factory=dict)
    """For each name, the packages that its value may come from."""
    constants: dict[str, list[Any]] = field(default_factory=dict)
    classes: dict[str, ast.ClassDef] = field(default_factory=dict)
    imports_all: bool = False

    def read(self, statements: Iterable[ast.AST]) -> "_Source":
        for node in statements:
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
                self._name(node.name, node.name, "ultralytics")
                if isinstance(node, ast.ClassDef):
                    self.classes[node.name] = node
            elif isinstance(node, ast.Import | ast.ImportFrom):
                for alias in node.names:
                    module = "ultralytics" if getattr(node, "level", 0) else getattr(node, "module", alias.name)
                    self._name((alias.asname or alias.name).partition(".")[0], alias.name, module.partition(".")[0])
                    self.imports_all |= alias.name == "*"
            elif isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
                self._assign(node.targets if isinstance(node, ast.Assign) else [node.target], node.value)
            elif isinstance(node, ast.Name):
                self.bound.add(node.id)
            else:
                self.read(ast.iter_child_nodes(node))
        return self

    def _name(self, name: str, original: str, source: str) -> None:
        self.bound.add(name)
        self.packages.setdefault(name, set()).add(source)
        self.named.setdefault(name, set()).add(original)

    def _assign(self, targets: Iterable[ast.expr], value: ast.expr) -> None:
        for target in targets:
            self.read([target])
            if isinstance(target, ast.Name) and isinstance(value, ast.Constant):
                self.constants.setdefault(target.id, []).append(value.value)


@functools.cache
def _source_of(module: ModuleType) -> _Source | None:
    with contextlib.suppress(OSError, TypeError, SyntaxError):
        return _Source().read(ast.parse(inspect.getsource(module)).body)
    return None


@functools.cache
def _source_of_class(kind: type) -> _Source | None:
    source = _source_of(sys.modules[kind.__module__])
    return _Source().read(found.body) if source and (found := source.classes.get(kind.__qualname__)) else None


def _is_changed(name: str, value: Any, source: _Source) -> bool:
    if isinstance(value, ModuleType) or is_ours(value):
        return False
    packages = source.packages.get(name, ())
    if is_outside(value):
        return package(value) not in packages
    if name not in source.bound:
        return not (source.imports_all or name.startswith("_"))
    if name in source.constants and isinstance(value, bool | int | float | str) and not name.startswith("_"):
        return value not in source.constants[name] and None not in source.constants[name]
    if type(value) in (functools.partial, functools.partialmethod) and name in source.named:
        return True
    value = bare(value)
    while is_library(value) and hasattr(value, "__wrapped__"):
        value = bare(value.__wrapped__)
    # A decorator's wrapper, and a built-in type such as `MethodType`, go by another name than the one that they have.
    if not isinstance(value, type | FunctionType | BuiltinFunctionType) or "<locals>" in value.__qualname__:
        return False
    if isinstance(value, FunctionType | BuiltinFunctionType) and packages == {"ultralytics"} and is_library(value):
        return True
    is_built_in = isinstance(value, BuiltinFunctionType) or value.__module__ == "builtins"
    return not is_built_in and value.__name__ not in source.named.get(name, {value.__name__})


def is_patched(holder: Any, name: str, value: Any) -> bool:
    """Return whether `holder` is an Ultralytics module or class whose source gives the name another value."""
    if not isinstance(holder, ModuleType | type) or package(holder) != "ultralytics":
        return False
    source = _source_of(holder) if isinstance(holder, ModuleType) else _source_of_class(holder)
    if source is None or (name.startswith("__") and not callable(value)):
        return False
    method = bare(value) if isinstance(holder, type) and name in source.named else None
    borrowed = isinstance(method, FunctionType) and package(method) == "ultralytics" and method.__name__ == name
    if borrowed and getattr(method, "__qualname__", "") != f"{holder.__name__}.{name}":
        return True
    return _is_changed(name, value, source)


def _sendable(value: Any) -> Any:
    """Return the value in a form that pickles correctly.

    A wrapper that has taken the wrapped function's name would be pickled by that name, and arrive as the wrapped
    function.
    """
    if not (isinstance(value, FunctionType) and value.__module__ != home(value)):
        return value
    twin = FunctionType(value.__code__, value.__globals__, value.__name__, value.__defaults__, value.__closure__)
    twin.__kwdefaults__ = value.__kwdefaults__
    return twin


def _in_class(module: str, name: str, owner: type) -> Iterator[Patch]:
    for attribute, value in vars(owner).items():
        # A layer that is a class attribute, such as `Conv.default_act`, is meant to be replaced, so always send it.
        if isinstance(value, torch.nn.Module) or is_patched(owner, attribute, value):
            yield Patch(module, (name, attribute), _sendable(value))


def _in_module(name: str, module: ModuleType) -> Iterator[Patch]:
    if source := _source_of(module):
        for key, value in list(vars(module).items()):
            if not key.startswith("__") and _is_changed(key, value, source):
                yield Patch(name, (key,), _sendable(value))
            elif key in source.classes and isinstance(value, type):
                yield from _in_class(name, key, value)


def pillow_switches() -> list[Patch]:
    """Return the settings by which a script makes Pillow accept images that would count as corrupt."""
    switches = ((module, name) for module, name in _PILLOW_SWITCHES if module in sys.modules)
    return [Patch(module, (name,), getattr(sys.modules[module], name)) for module, name in switches]


@garbage.paused()
def find() -> list[Patch]:
    patches: list[Patch] = []
    for name, module in sorted(sys.modules.copy().items()):
        if f"{name}.".startswith("ultralytics.") and not name.startswith(_ONLY_FOR_THE_REAL_RUN):
            patches += _in_module(name, module)
        elif name in _NAMESPACES:
            patches += [Patch(name, (key,), value) for key, value in vars(module).items() if is_outside(value)]
    patches += pillow_switches()
    # A wrapper of these has run already, by the time that a job is known.
    return [patch for patch in patches if patch.path not in {("Model", "train"), ("Model", "tune")}]

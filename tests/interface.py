"""`python -m tests.interface` describes the public interface of the yolotune that it imports, as JSON."""

import dataclasses
import inspect
import json
import typing

import typer

import yolotune
from yolotune.cli.app import app
from yolotune.domain.records import key_of
from yolotune.report.progress import Progress


def parameters(function):
    return [
        [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)]
        for each in inspect.signature(function).parameters.values()
    ]


def reachable(kind, found):
    """Our classes in a type, and in their fields."""
    for inner in typing.get_args(kind):
        reachable(inner, found)
    if inspect.isclass(kind) and kind.__module__.startswith("yolotune.") and kind not in found:
        found.append(kind)
        for hint in typing.get_type_hints(kind).values():
            reachable(hint, found)


def members(kind):
    """A record's JSON keys, or else a class's public methods and attributes."""
    if dataclasses.is_dataclass(kind):
        return {key_of(field): [] for field in dataclasses.fields(kind)}
    own = {
        name: value
        for base in kind.__mro__
        if base.__module__.startswith("yolotune.")
        for name, value in vars(base).items()
    }
    return {name: parameters(v) if inspect.isfunction(v) else [] for name, v in own.items() if not name.startswith("_")}


def interface():
    exported, classes = {name: getattr(yolotune, name) for name in yolotune.__all__}, [Progress]
    for value in exported.values():
        for kind in typing.get_type_hints(value).values() if inspect.isfunction(value) else [value]:
            reachable(kind, classes)
    for method in filter(inspect.isfunction, vars(Progress).values()):
        for kind in typing.get_type_hints(method).values():
            reachable(kind, classes)
    functions = {name: value for name, value in exported.items() if inspect.isfunction(value)}
    commands = typer.main.get_command(app).commands
    return {
        "exports": {name: [] for name in exported},
        "functions": {name: parameters(value) for name, value in functions.items()},
        "classes": {kind.__name__: members(kind) for kind in classes},
        "commands": {
            name: {each.opts[0]: [["default", "", repr(each.default)]] for each in command.params}
            for name, command in commands.items()
        },
    }


if __name__ == "__main__":
    print(json.dumps(interface()))

"""`python -m tests.interface` describes the public interface of the yolotune that it imports, as JSON."""

import dataclasses
import inspect
import json
import typing

import typer

import yolotune
from yolotune.cli.app import app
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
    """A record's fields are its JSON keys too."""
    own = {
        name: value
        for base in kind.__mro__
        if base.__module__.startswith("yolotune.")
        for name, value in vars(base).items()
    }
    public = {name: value for name, value in own.items() if not name.startswith("_") or name == "__init__"}
    described = {name: parameters(value) if inspect.isfunction(value) else [] for name, value in public.items()}
    return described | {
        field.name: [] for field in (dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ())
    }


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

"""Pickles a job for a child process, with the classes and functions that the user's script defines."""

import contextlib
import importlib
import io
import os
import pickle
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from yolotune.domain.errors import InputError


def by_import(value: Any) -> Any:
    """Pickle by name a module that has its own class, such as `torch.ops`. cloudpickle cannot send those."""
    if isinstance(value, ModuleType) and type(value) is not ModuleType:
        for name, module in sys.modules.copy().items():
            if module is value:
                return importlib.import_module, (name,)
    return NotImplemented


def modules_being_imported() -> list[ModuleType]:
    modules = (module for module in sys.modules.copy().values() if type(module) is ModuleType)
    return [module for module in modules if getattr(vars(module).get("__spec__"), "_initializing", False)]


@contextlib.contextmanager
def scripts_by_value() -> Iterator[set[str]]:
    """Make cloudpickle send the running scripts' code by value during the block, and yield their module names.

    These are `__main__` and the modules that are still being imported, because they train at the top level. Another
    process would run them again if it imported them.
    """
    import cloudpickle

    running = modules_being_imported()
    with contextlib.ExitStack() as undo:
        for module in running:
            cloudpickle.register_pickle_by_value(module)
            undo.callback(cloudpickle.unregister_pickle_by_value, module)
        yield {"__main__", *(module.__name__ for module in running)}


def packed(value: Any, reduce: Callable[[Any], Any] = lambda each: NotImplemented) -> bytes:
    """Pickle a value for a child process of ours. It may hold objects of classes that the user's script defines."""
    import cloudpickle

    of_the_script: list[Any] = []

    class Noting(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, each: Any) -> Any:
            if isinstance(each, type | FunctionType) and each.__module__ in scripts:
                of_the_script.append(each)
            reduced = (reducer(each) for reducer in (reduce, by_import, super().reducer_override))
            return next((way for way in reduced if way is not NotImplemented), NotImplemented)

    try:
        # The list is pickled after the value, so it is complete by then.
        with scripts_by_value() as scripts:
            Noting(content := io.BytesIO()).dump((value, of_the_script))
    except Exception as error:
        raise InputError(
            f"A part of the job cannot be passed to another process: {error}.", "Give an object that can be pickled."
        ) from None
    return pickle.dumps(([os.path.abspath(folder) for folder in sys.path], content.getvalue()))


def unpacked(content: bytes) -> Any:
    """Unpickle with the sender's `sys.path`. Put the script's classes back in their modules, for checkpoints."""
    folders, content = pickle.loads(content)
    sys.path[:] = dict.fromkeys([*folders, *sys.path])
    value, of_the_script = pickle.loads(content)
    for each in of_the_script:
        vars(sys.modules.setdefault(each.__module__, ModuleType(each.__module__))).setdefault(each.__qualname__, each)
    return value


def pack(path: Path, value: Any) -> None:
    path.write_bytes(packed(value))


def unpack(path: Path) -> Any:
    return unpacked(path.read_bytes())

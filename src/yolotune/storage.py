"""Our own files: where they live, how they are written, and how records become JSON and back."""

import contextlib
import dataclasses
import errno
import functools
import hashlib
import importlib
import io
import json
import math
import os
import pickle
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, TypeVar, cast

from yolotune.domain import SCHEMA, objects
from yolotune.domain.errors import InputError, YolotuneError
from yolotune.domain.settings import Settings

T = TypeVar("T")


def cache_dir() -> Path:
    """The home of journals, logs of failed trials, staged datasets and decoded images."""
    import platformdirs

    return Path(os.environ.get("YOLOTUNE_CACHE") or platformdirs.user_cache_dir("yolotune")).absolute()


def data_dir() -> Path:
    """The home of what is the user's, and cannot be made again."""
    import platformdirs

    return Path(platformdirs.user_data_dir("yolotune"))


def remedy(error: OSError) -> str:
    return {
        errno.ENOSPC: "Make room on that disk.",
        errno.EDQUOT: "Make room: your quota on that disk is used up.",
        errno.EROFS: "That disk is read-only: choose a folder on another one.",
        errno.EACCES: "Check its permissions.",
        errno.EPERM: "Check its permissions.",
        errno.ENOENT: "Check the path.",
        errno.ENOTDIR: "A part of that path is a file: choose another.",
        errno.EEXIST: "A file is in the way: move it, or choose another path.",
        errno.EISDIR: "That is a folder: name a file.",
        errno.ELOOP: "A link there leads back to itself: remove it.",
        errno.ENAMETOOLONG: "Choose a shorter path.",
        errno.ENOMEM: "Memory ran out: free some, or allow more.",
        errno.EMFILE: "Too many files are open: raise the limit with `ulimit -n 4096`.",
    }.get(error.errno or 0, "Check that path and its disk.")


def write_atomically(path: Path, text: str) -> None:
    """Readers see the old file or the new one, never a part."""
    path = Path(os.path.realpath(path))
    partial = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("w", encoding="utf-8", errors="backslashreplace", newline="\n") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise YolotuneError(f"Cannot write {path}: {error.strerror}.", remedy(error)) from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def _encodable(value: Any) -> Any:
    if isinstance(value, Settings):
        return value.as_dict()
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return objects.as_data(value) or repr(value)


def plain(record: Any) -> Any:
    """A record as dicts, lists and scalars. An object of the user's that cannot describe itself becomes its repr."""
    return json.loads(json.dumps(record, default=_encodable))


def to_json(record: Any) -> str:
    return json.dumps({"generator": "yolotune", "schema": SCHEMA, **plain(record)}, indent=2, allow_nan=False) + "\n"


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(plain(parts), sort_keys=True).encode()).hexdigest()[:16]


@functools.cache
def _adapter(kind: Any) -> Any:
    from pydantic import TypeAdapter

    return TypeAdapter(kind)


def _infinite(value: Any, where: str) -> str | None:
    """Where a record holds a number that is not finite."""
    if isinstance(value, float):
        return None if math.isfinite(value) else where
    inner = vars(value) if dataclasses.is_dataclass(value) else value
    items = inner.items() if isinstance(inner, dict) else enumerate(inner) if isinstance(inner, list | tuple) else ()
    return next(filter(None, (_infinite(item, f"{where}.{key}") for key, item in items)), None)


def load(kind: type[T], data: Any, source: str = "the record") -> T:
    """Check plain data against a record type, and name the first value that does not fit."""
    from pydantic import ValidationError

    try:
        record: T = _adapter(cast(Any, kind)).validate_python(data)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"])) or "the top level"
        raise InputError(
            f"In {source}, {where}: {first['msg']}.", "Correct that value, or write the file anew."
        ) from None
    if place := _infinite(record, ""):
        raise InputError(f"In {source}, {place[1:]} is not a finite number.", "Correct that value.")
    return record


def check_schema(data: dict[str, Any], source: str) -> None:
    if str(data.get("schema")) != str(SCHEMA):
        raise InputError(
            f"{source} has format version {data.get('schema')!r}, and this yolotune reads version {SCHEMA}.",
            "Upgrade yolotune, or run the command that wrote it again.",
        )


def by_import(value: Any) -> Any:
    """A reducer for modules of a class of their own, such as `torch.ops`, which cloudpickle cannot send."""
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
    """Yields the names of `__main__` and of the modules whose import has not ended, because they train at the top.

    Inside, cloudpickle sends their code whole. Another process would run them again if it imported them.
    """
    import cloudpickle

    running = modules_being_imported()
    with contextlib.ExitStack() as undo:
        for module in running:
            cloudpickle.register_pickle_by_value(module)
            undo.callback(cloudpickle.unregister_pickle_by_value, module)
        yield {"__main__", *(module.__name__ for module in running)}


def packed(value: Any, reduce: Callable[[Any], Any] = lambda each: NotImplemented) -> bytes:
    """For a child process of ours. It may hold objects of classes that the user's script defines."""
    import cloudpickle

    of_the_script: list[Any] = []

    class Noting(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, each: Any) -> Any:
            if isinstance(each, type | FunctionType) and each.__module__ in scripts:
                of_the_script.append(each)
            reduced = (reducer(each) for reducer in (reduce, by_import, super().reducer_override))
            return next((way for way in reduced if way is not NotImplemented), NotImplemented)

    try:
        # The list comes second, and so is whole by the time that it is written.
        with scripts_by_value() as scripts:
            Noting(content := io.BytesIO()).dump((value, of_the_script))
    except Exception as error:
        raise InputError(
            f"A part of the job cannot be passed to another process: {error}.", "Give an object that can be pickled."
        ) from None
    return pickle.dumps(([os.path.abspath(folder) for folder in sys.path], content.getvalue()))


def unpacked(content: bytes) -> Any:
    """Modules are found as the sender found them. The script's classes get their names back, for checkpoints."""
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

"""Our own files: where they live, how they are written, and how records become JSON and back."""

import contextlib
import dataclasses
import functools
import hashlib
import json
import os
from pathlib import Path
from typing import Any, TypeVar, cast

from yolotune.domain import SCHEMA
from yolotune.domain.errors import InputError, YolotuneError

T = TypeVar("T")


def cache_dir() -> Path:
    """The home of journals, logs of failed trials and staged datasets."""
    import platformdirs

    return Path(os.environ.get("YOLOTUNE_CACHE") or platformdirs.user_cache_dir("yolotune")).absolute()


def write_atomically(path: Path, text: str) -> None:
    """Readers see the old file or the new one, never a part."""
    path = path.resolve()
    partial = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("w", encoding="utf-8", errors="backslashreplace", newline="\n") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise YolotuneError(
            f"Cannot write {path}: {error.strerror}.", "Free some space or choose another path."
        ) from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def plain(record: Any) -> Any:
    """A record as dicts, lists and scalars."""
    return json.loads(json.dumps(record, default=dataclasses.asdict))


def to_json(record: Any) -> str:
    return json.dumps({"generator": "yolotune", "schema": SCHEMA, **plain(record)}, indent=2, allow_nan=False) + "\n"


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(plain(parts), sort_keys=True).encode()).hexdigest()[:16]


@functools.cache
def _adapter(kind: Any) -> Any:
    from pydantic import TypeAdapter

    return TypeAdapter(kind)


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
    return record


def check_schema(data: dict[str, Any], source: str) -> None:
    if str(data.get("schema")) != str(SCHEMA):
        raise InputError(
            f"{source} has format version {data.get('schema')!r}, and this yolotune reads version {SCHEMA}.",
            "Upgrade yolotune, or run the command that wrote it again.",
        )

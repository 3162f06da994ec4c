"""Converts records to plain data and JSON, and validates such data when it is loaded."""

import dataclasses
import functools
import hashlib
import json
import math
from typing import Any, TypeVar, cast

from yolotune.domain import SCHEMA, objects
from yolotune.domain.errors import InputError
from yolotune.domain.settings import Settings

T = TypeVar("T")


def key_of(field: "dataclasses.Field[Any]") -> str:
    """Return a field's key in files. pydantic reads the same `alias`."""
    return str(field.metadata.get("alias", field.name))


def _encodable(value: Any) -> Any:
    if isinstance(value, Settings):
        return value.as_dict()
    if dataclasses.is_dataclass(value):
        return {key_of(field): getattr(value, field.name) for field in dataclasses.fields(value)}
    return objects.as_data(value) or repr(value)


def plain(record: Any) -> Any:
    """Convert a record to dicts, lists and scalars. A user's object that cannot be converted becomes its repr."""
    return json.loads(json.dumps(record, default=_encodable))


def to_json(record: Any) -> str:
    return json.dumps({"generator": "yolotune", "schema": SCHEMA, **plain(record)}, indent=2, allow_nan=False) + "\n"


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(plain(parts), sort_keys=True).encode()).hexdigest()[:16]


@functools.cache
def _adapter(kind: Any) -> Any:
    from pydantic import TypeAdapter

    return TypeAdapter(kind)


def _find_non_finite(value: Any, where: str) -> str | None:
    """Return the path of the first number in a record that is not finite, or None."""
    if isinstance(value, float):
        return None if math.isfinite(value) else where
    inner = vars(value) if dataclasses.is_dataclass(value) else value
    items = inner.items() if isinstance(inner, dict) else enumerate(inner) if isinstance(inner, list | tuple) else ()
    return next(filter(None, (_find_non_finite(item, f"{where}.{key}") for key, item in items)), None)


def load(kind: type[T], data: Any, source: str = "the record") -> T:
    """Build a record from plain data. Raise an InputError that names the first invalid value."""
    from pydantic import ValidationError

    try:
        record: T = _adapter(cast(Any, kind)).validate_python(data)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"])) or "the top level"
        raise InputError(
            f"In {source}, {where}: {first['msg']}.", "Correct that value, or write the file anew."
        ) from None
    if place := _find_non_finite(record, ""):
        raise InputError(f"In {source}, {place[1:]} is not a finite number.", "Correct that value.")
    return record


def check_schema(data: dict[str, Any], source: str) -> None:
    if str(data.get("schema")) != str(SCHEMA):
        raise InputError(
            f"{source} has format version {data.get('schema')!r}, and this yolotune reads version {SCHEMA}.",
            "Upgrade yolotune, or run the command that wrote it again.",
        )

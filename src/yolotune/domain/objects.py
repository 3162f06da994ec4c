"""Arguments whose values are Python objects, such as Albumentations transforms."""

from typing import Any


def as_data(value: Any) -> dict[str, Any] | None:
    """Return an Albumentations transform as the dict that Ultralytics saves and loads, or None if that fails."""
    try:
        data = value.to_dict()
    except Exception:  # not a transform, or a transform that holds a function
        return None
    return data if isinstance(data, dict) and "transform" in data and fits_a_file(data) else None


def fits_a_file(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return all(map(fits_a_file, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int | float | str | None) or as_data(value) is not None


def unsaved(args: dict[str, Any]) -> tuple[str, ...]:
    """Return the names of the arguments that cannot be saved in a file."""
    return tuple(key for key, value in args.items() if not fits_a_file(value))

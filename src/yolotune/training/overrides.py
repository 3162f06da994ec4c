"""Gives one object an attribute that its copies do not get, and that a subclass's own method still hides.

A plain attribute would travel with a copy, and answer there with the original's data. So the object's class gets a
`Seam`, once, which passes through for every other object.
"""

from typing import Any

_ON_THE_OBJECT = "_yolotune_overrides"


def _definer(kind: type, name: str) -> type:
    return next((each for each in kind.__mro__ if name in vars(each)), kind)


class Seam:
    def __init__(self, holder: type, name: str) -> None:
        self._holder, self._name = holder, name
        self.plain = vars(holder).get(name)
        """What the class itself had under this name, if anything."""

    def __get__(self, instance: Any, kind: type) -> Any:
        ours = getattr(instance, "__dict__", {}).get(_ON_THE_OBJECT)
        if ours and ours.owner is instance and self._name in ours.values and _definer(kind, self._name) is self._holder:
            return ours.values[self._name]
        if self.plain is not None:
            return self.plain.__get__(instance, kind) if hasattr(type(self.plain), "__get__") else self.plain
        return getattr(super(self._holder, kind if instance is None else instance), self._name)


def _put_a_seam(kind: type, name: str) -> None:
    if type(vars(holder := _definer(kind, name)).get(name)) is not Seam:
        setattr(holder, name, Seam(holder, name))


class _Overrides:
    def __init__(self, owner: Any) -> None:
        self.owner = owner
        self.values: dict[str, Any] = {}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        for name in self.values:  # a spawned worker has imported the class anew
            _put_a_seam(type(self.owner), name)


def override(instance: Any, name: str, value: Any) -> None:
    """Make `instance.name` give this value. The class's own method is still found on the class."""
    ours = vars(instance).get(_ON_THE_OBJECT)
    if not ours or ours.owner is not instance:
        ours = vars(instance)[_ON_THE_OBJECT] = _Overrides(instance)
    ours.values[name] = value
    _put_a_seam(type(instance), name)

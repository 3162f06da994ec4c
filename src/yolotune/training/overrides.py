"""Gives one object an attribute that its copies do not get, and that a subclass's own method still hides.

A plain attribute would travel with a copy, and answer there with the original's data. So the object's class gets a
seam, once, which passes through for every other object.
"""

import operator
from typing import Any

_ON_THE_OBJECT = "_yolotune_overrides"
_SEAMS: dict[tuple[type, str], "MethodSeam"] = {}


def _definer(kind: type, name: str) -> type:
    return next((each for each in kind.__mro__ if name in vars(each)), kind)


class _Seam:
    """Stands in a class that has nothing under this name."""

    def __init__(self, holder: type, name: str) -> None:
        self._holder, self._name = holder, name

    def _for_others(self, instance: Any, kind: type) -> Any:
        return getattr(super(self._holder, kind if instance is None else instance), self._name)

    def __get__(self, instance: Any, kind: type) -> Any:
        ours = getattr(instance, "__dict__", {}).get(_ON_THE_OBJECT)
        if ours and ours.owner is instance and self._name in ours.values and _definer(kind, self._name) is self._holder:
            return ours.values[self._name]
        return self._for_others(instance, kind)


class MethodSeam(_Seam):
    """Stands in a method's place, and passes for it with code that reads the class's `__dict__`, as `mock` does."""

    def __init__(self, holder: type, name: str) -> None:
        super().__init__(holder, name)
        self.plain = vars(holder)[name]

    def _for_others(self, instance: Any, kind: type) -> Any:
        return self.plain.__get__(instance, kind) if hasattr(type(self.plain), "__get__") else self.plain

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.plain)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.plain, name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A class that is sent whole to another process arrives with its own method."""
        return operator.getitem, ([self.plain], 0)

    def __call__(self, *args: Any, **options: Any) -> Any:
        return self.plain(*args, **options)


def _put_a_seam(kind: type, name: str) -> None:
    if name not in vars(holder := _definer(kind, name)):
        setattr(holder, name, _Seam(holder, name))
    elif not isinstance(vars(holder)[name], _Seam):
        seam = _SEAMS[holder, name] = MethodSeam(holder, name)
        setattr(holder, name, seam)


def mend_seams() -> None:
    """Put back each seam that the user's code has removed, by patching a method and then restoring it."""
    for (holder, name), seam in list(_SEAMS.items()):
        if vars(holder).get(name) is seam.plain:
            setattr(holder, name, seam)


class _Overrides:
    def __init__(self, owner: Any) -> None:
        self.owner = owner
        self.values: dict[str, Any] = {}

    def __deepcopy__(self, memo: Any) -> None:
        """A deep copy gets none: nothing would turn them off when its code changes."""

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

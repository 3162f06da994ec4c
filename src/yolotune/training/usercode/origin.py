"""Tells whose code a function or an object is: ours, a library's, an Ultralytics release's, or the user's."""

import functools
import sys
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

from yolotune.inputs import upstream
from yolotune.training.overrides import MethodSeam

# The libraries that Ultralytics trains with. Any other package counts as the user's, and so does a mock.
_LIBRARIES = {
    *sys.stdlib_module_names, "yolotune", "torch", "torchvision", "numpy", "cv2", "PIL", "polars", "scipy",
    "albumentations", "typing_extensions",
} - {"unittest"}  # fmt: skip
_CYTHON = ("cython_function_or_method", "fused_cython_function")


def bare(value: Any) -> Any:
    """Return the function inside a method, a property, a partial or a seam. Other values are returned unchanged."""
    kind = type(value)  # a proxy would pass `isinstance`
    if kind in (functools.partial, functools.partialmethod, functools.cached_property):
        return bare(value.func)
    if kind in (staticmethod, classmethod, MethodType):
        return bare(value.__func__)
    if kind is MethodSeam:
        return bare(value.plain)
    return bare(value.fget) if kind is property else value


def home(value: Any) -> str:
    """Return the name of the module that defines the value.

    A wrapper's `__module__` may be copied, so it is not used.
    """
    value = bare(value)
    if type(value) is FunctionType:
        return str(value.__globals__.get("__name__"))
    if type(value) is BuiltinFunctionType or type(value).__name__ in _CYTHON:
        return str(value.__module__ or "builtins")
    if isinstance(value, ModuleType):
        return value.__name__
    return str((value if isinstance(value, type) else type(value)).__module__)


def package(value: Any) -> str:
    return home(value).partition(".")[0]


def is_ours(value: Any) -> bool:
    return package(value) == "yolotune"


def is_library(value: Any) -> bool:
    return package(value) in _LIBRARIES


def is_outside(value: Any) -> bool:
    """Return whether the value comes from neither a library nor the Ultralytics package, which may be a fork."""
    return not is_library(value) and package(value) != "ultralytics"


def file_of(module: Any) -> str:
    """Return an Ultralytics module's path, as it is named in a wheel."""
    return str(module.__name__.replace(".", "/") + ("/__init__.py" if hasattr(module, "__path__") else ".py"))


def _is_released(code: CodeType, module_name: str) -> bool:
    module = sys.modules.get(module_name)
    if module is None or code.co_filename != module.__file__:  # edited text can be compiled into a module
        return False
    return not any(code.co_firstlineno in each.lines for each in upstream.changed_in(file_of(module)))


def is_upstream(function: Any) -> bool:
    """Return whether this is an unchanged function of an Ultralytics release. Only a library may have wrapped it."""
    function = bare(function)
    while is_library(function) and hasattr(function, "__wrapped__"):
        function = bare(function.__wrapped__)
    if type(function) is not FunctionType or package(function) != "ultralytics":
        return False
    return _is_released(function.__code__, home(function))


def is_our_frame(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("yolotune.")


def is_users_frame(frame: FrameType) -> bool:
    name = str(frame.f_globals.get("__name__"))
    top = name.partition(".")[0]
    return not (top in _LIBRARIES or (top == "ultralytics" and _is_released(frame.f_code, name)))

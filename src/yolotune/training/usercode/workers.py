"""Gives spawned loader workers the user's code, without running their script again.

Python would import the script in each worker, which starts training again unless the script has a main guard.
"""

import contextlib
import importlib
import io
import multiprocessing.spawn
import os
import sys
from collections import ChainMap
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any

import cloudpickle

from yolotune.store import pickles
from yolotune.training.seams import diverted
from yolotune.training.usercode import patches
from yolotune.training.usercode.fence import Fence

fence: Fence | None = None
"""This process's fence, which its workers get too."""


def without_the_script() -> contextlib.AbstractContextManager[None]:
    """Keep processes that this thread starts inside the block from importing the main script."""

    def preparation(plain: Callable[[str], dict[str, Any]], name: str) -> dict[str, Any]:
        return {key: value for key, value in plain(name).items() if not key.startswith("init_main_")}

    return diverted(multiprocessing.spawn, "get_preparation_data", preparation)


def has_a_main_guard() -> bool | None:
    """Return whether the script seems to have a `__main__` guard, or None without a script, as in a notebook."""
    file = getattr(sys.modules["__main__"], "__file__", None)
    return b"__main__" in Path(file).read_bytes() if file and os.path.isfile(file) else None


def _put_up(given: Fence | None) -> None:
    if given:
        importlib.import_module("ultralytics")  # the fence stands in for some functions of torch and OpenCV
        given.enable()


class _Fencing:
    """Puts the fence up as it is unpickled, and so before any module of the user's is imported."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _put_up, (fence,)


def dumps(*values: Any) -> bytes:
    """Pickle the script's classes and functions by value, and share tensors and queues as multiprocessing does."""

    reducers = ChainMap(dict(ForkingPickler(io.BytesIO()).dispatch_table), cloudpickle.Pickler.dispatch_table)

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        dispatch_table = reducers

        def reducer_override(self, each: Any) -> Any:
            return super().reducer_override(each) if (way := pickles.by_import(each)) is NotImplemented else way

    with pickles.scripts_by_value():
        Pickler(content := io.BytesIO()).dump((_Fencing(), *values))
    return content.getvalue()


def preparations() -> list[Callable[[], None]]:
    """Return the functions that apply this process's patches in a new process."""
    return [patch.apply for patch in patches.find()]

"""Keeps the user's code from changing any file while it runs in a burst.

What it writes goes to a mirror of the file system in our scratch folder, where it finds it again. What cannot be sent
there is refused. Libraries that write from C, other than torch and OpenCV, and programs that it starts are not seen.
"""

import builtins
import contextlib
import functools
import io
import os
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import torch

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
# For each audit event, the arguments that name what it changes, and the one that makes them relative to a folder.
_EVENTS = {
    "os.remove": ((0,), 1), "os.rmdir": ((0,), 1), "os.mkdir": ((0,), 2), "os.rename": ((0, 1), 2),
    "os.symlink": ((1,), 2), "os.link": ((1,), 3), "os.truncate": ((0,), None), "shutil.rmtree": ((0,), None),
    "sqlite3.connect": ((0,), None),
}  # fmt: skip


def _within(path: str, folders: tuple[str, ...]) -> bool:
    return os.path.join(path, "").startswith(tuple(os.path.join(folder, "") for folder in folders))


@dataclass(frozen=True)
class Fence:
    mirror: str
    ours: tuple[str, ...]
    """The folders that a burst may write in."""
    dataset: tuple[str, ...]

    def guards(self, file: Any) -> bool:
        if not isinstance(file, str | bytes | os.PathLike) or os.fsdecode(file) in {"", ":memory:", os.devnull}:
            return False
        path, home = os.path.realpath(os.fsdecode(file)), os.path.realpath(Path.home())
        if _within(path, (*self.ours, "/dev", "/proc")) or path.startswith("\\\\.\\"):
            return False
        libraries_caches = tuple(os.path.join(home, name) for name in (".", "Library", "AppData"))
        return _within(path, self.dataset) or not path.startswith(libraries_caches)

    def _mirrored(self, file: Any) -> str:
        drive, path = os.path.splitdrive(os.path.abspath(os.fsdecode(file)))
        return os.path.join(self.mirror, drive.strip(":\\"), path.lstrip(os.sep))

    def _for_writing(self, file: Any) -> Any:
        if not self.guards(file):
            return file
        os.makedirs(os.path.dirname(mirrored := self._mirrored(file)), exist_ok=True)
        return mirrored

    def _open(self, plain: Callable[..., Any], file: Any, mode: str = "r", *args: Any, **options: Any) -> Any:
        if set(mode) & set("wax+"):
            source, file = file, self._for_writing(file)
            if file is not source and "+" in mode and "w" not in mode and not os.path.exists(file):
                with contextlib.suppress(FileNotFoundError):
                    shutil.copyfile(source, file)
        elif not isinstance(file, int) and os.access(mirrored := self._mirrored(file), os.F_OK):
            file = mirrored
        return plain(file, mode, *args, **options)

    def _stat(self, plain: Callable[..., Any], path: Any, **options: Any) -> Any:
        try:
            return plain(path, **options)
        except FileNotFoundError:
            if options.get("dir_fd") is None and os.access(mirrored := self._mirrored(path), os.F_OK):
                return plain(mirrored, **options)
            raise

    def _mkdir(self, plain: Callable[..., Any], path: Any, *args: Any, **options: Any) -> None:
        if options.get("dir_fd") is None and self.guards(path):
            os.makedirs(self._mirrored(path), exist_ok=True)
        else:
            plain(path, *args, **options)

    def _remove(self, plain: Callable[..., Any], path: Any, **options: Any) -> None:
        if options.get("dir_fd") is None and self.guards(path):
            Path(self._mirrored(path)).unlink(missing_ok=True)
        else:
            plain(path, **options)

    def _rename(self, plain: Callable[..., Any], source: Any, target: Any, **options: Any) -> None:
        plain(self._for_writing(source), self._for_writing(target), **options)

    def _write(self, plain: Callable[..., Any], file: Any, *args: Any, **options: Any) -> Any:
        return plain(self._for_writing(file), *args, **options)

    def _refuse(self, event: str, args: tuple[Any, ...]) -> None:
        if event == "open":
            files = args[:1] if args[2] & _WRITING else ()
        elif event in _EVENTS:
            places, folder = _EVENTS[event]
            files = tuple(args[place] for place in places) if folder is None or args[folder] in {None, -1} else ()
        else:
            return
        for file in filter(self.guards, files):
            raise PermissionError(f"yolotune lets no trial change {os.fsdecode(file)}")

    def put_up(self) -> None:
        """For the rest of this process, and in those that it forks."""
        stand_ins: list[tuple[Any, str, Callable[..., Any]]] = [
            (builtins, "open", self._open), (io, "open", self._open), (os, "stat", self._stat),
            (os, "mkdir", self._mkdir), (os, "remove", self._remove), (os, "unlink", self._remove),
            (os, "rename", self._rename), (os, "replace", self._rename),
            (cv2, "imwrite", self._write), (torch.serialization, "_open_zipfile_writer", self._write),
        ]  # fmt: skip
        for owner, name, stand_in in stand_ins:
            setattr(owner, name, functools.partial(stand_in, getattr(owner, name)))
        sys.addaudithook(self._refuse)

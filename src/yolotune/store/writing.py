"""Writes files atomically, and checks that an output would not overwrite a file that yolotune did not write."""

import contextlib
import os
from pathlib import Path

from yolotune.domain.errors import InputError, YolotuneError, remedy


def write_atomically(path: Path, text: str) -> None:
    """Write the text so that readers see the old file or the new one, never a partial one."""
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


# How each kind of file that we write begins.
_OURS = (b"# Written by yolotune", b'{\n  "generator": "yolotune"', b"<!doctype html>\n<!-- Written by yolotune")


def check_writable(path: Path, force: bool, suffixes: tuple[str, ...]) -> None:
    if path.suffix.lower() not in suffixes:
        raise InputError(f"The output {path} does not end in {suffixes[0]}.", f"Name it like yolotune{suffixes[0]}.")
    folder = next(parent for parent in path.absolute().parents if os.path.exists(parent))
    if os.path.isdir(path) or not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise InputError(f"Cannot write {path}.", "Give --out a file in a folder that you may write to.")
    if os.path.exists(path) and not force:
        try:
            with path.open("rb") as file:
                ours = file.read(64).replace(b"\r\n", b"\n").startswith(_OURS)
        except OSError:
            ours = False
        if not ours:
            raise InputError(f"{path} exists, and yolotune did not write it.", "Choose another --out, or add --force.")

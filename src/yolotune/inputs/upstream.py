"""Finds which parts of the installed Ultralytics differ from its releases. It compares content, and imports nothing.

A file is upstream if pip installed it from a package index and its hash is in pip's RECORD. In any other file, each
definition's hash is looked up in `upstream.txt`, which holds the hashes of the supported releases.
"""

import base64
import functools
import hashlib
from pathlib import Path

from yolotune.inputs.definitions import Definition, definitions
from yolotune.inputs.installed import package_dir


@functools.cache
def _recorded() -> dict[str, str]:
    """Return each file's hash from pip's RECORD.

    Return none for an install from a folder, a file or a repository, which may be a fork.
    """
    from importlib import metadata

    try:
        installed = metadata.distribution("ultralytics")
    except metadata.PackageNotFoundError:
        return {}
    files = () if installed.read_text("direct_url.json") else installed.files or ()
    return {file.as_posix(): file.hash.value for file in files if file.hash}


@functools.cache
def _shipped() -> frozenset[str]:
    return frozenset(Path(__file__).with_suffix(".txt").read_text(encoding="ascii").split())


@functools.cache
def unrecorded_files() -> dict[str, str]:
    """Return the source files that do not match pip's RECORD, with their hashes. These tell one fork from another."""
    found = {}
    for file in sorted(package_dir().rglob("*.py")):
        name = file.relative_to(package_dir().parent).as_posix()
        digest = base64.urlsafe_b64encode(hashlib.sha256(file.read_bytes()).digest()).rstrip(b"=").decode()
        if _recorded().get(name) != digest:
            found[name] = digest
    return found


@functools.cache
def changed_in(file: str) -> tuple[Definition, ...]:
    """Return the definitions that no supported release has, in a file such as `ultralytics/data/base.py`."""
    if file not in unrecorded_files():
        return ()
    try:
        found = definitions((package_dir().parent / file).read_bytes())
    except (SyntaxError, ValueError):  # Python cannot import it either
        return ()
    return tuple(each for each in found if each.hash not in _shipped())


def is_changed(*parts: str) -> bool:
    """Return whether any definition has changed in these folders or files. With no `parts`, check the whole package."""
    starts = tuple(f"ultralytics/{part}" for part in parts or ("",))
    return any(changed_in(file) for file in unrecorded_files() if file.startswith(starts))

"""Which of the installed Ultralytics' source is a release's own. It goes by content, and imports nothing.

A file is upstream if pip's RECORD of an install from an index has its hash. In any other file, each definition is
looked up among the shipped hashes of the supported releases.
"""

import base64
import functools
import hashlib
from pathlib import Path

from yolotune.inputs.definitions import Definition, definitions
from yolotune.inputs.installed import package_dir


@functools.cache
def _recorded() -> dict[str, str]:
    """The hash of each released file. What pip installed from a folder, a file or a repository may be a fork."""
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
    """The source files that pip's RECORD does not vouch for, each with its hash. They tell one fork from another."""
    found = {}
    for file in sorted(package_dir().rglob("*.py")):
        name = file.relative_to(package_dir().parent).as_posix()
        digest = base64.urlsafe_b64encode(hashlib.sha256(file.read_bytes()).digest()).rstrip(b"=").decode()
        if _recorded().get(name) != digest:
            found[name] = digest
    return found


@functools.cache
def changed_in(file: str) -> tuple[Definition, ...]:
    """The definitions that no release has, in a file such as `ultralytics/data/base.py`."""
    if file not in unrecorded_files():
        return ()
    try:
        found = definitions((package_dir().parent / file).read_bytes())
    except (SyntaxError, ValueError):  # Python cannot import it either
        return ()
    return tuple(each for each in found if each.hash not in _shipped())


def is_changed(*parts: str) -> bool:
    """Whether any definition has changed in these folders or files of the package, or without them anywhere."""
    starts = tuple(f"ultralytics/{part}" for part in parts or ("",))
    return any(changed_in(file) for file in unrecorded_files() if file.startswith(starts))

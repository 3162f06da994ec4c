"""Reads the versions of Python and its packages without importing them, and checks imports in a child process."""

import contextlib
import dataclasses
import importlib.util
import json
import multiprocessing
import os
import platform
import re
import subprocess
import sys
from pathlib import Path

from yolotune.domain.machine import Software
from yolotune.inputs import features
from yolotune.probe import sysfs

_IMPORT_CHECK = """
import importlib, json, sys
errors = {}
for name in ("cv2", "torch", "torchvision"):
    try:
        module = importlib.import_module(name)
        if name == "torchvision":  # its compiled operators load late
            module.ops.nms(sys.modules["torch"].zeros(1, 4), sys.modules["torch"].zeros(1), 0.5)
    except Exception as error:
        errors[name] = str(error)
torch = None if "torch" in errors else sys.modules["torch"]
architectures = getattr(getattr(torch, "_C", None), "_cuda_getArchFlags", str)() or ""  # this one needs no GPU
print(json.dumps([errors, bool(torch) and torch.cuda.is_available(), architectures.split()]))
"""


def _assigned(package: str, file: str, name: str) -> str | None:
    """Return the string that a package's file assigns to `name`: empty if it assigns None, and None if not found."""
    spec = importlib.util.find_spec(package)
    source = sysfs.text(Path(spec.origin).with_name(file)) if spec and spec.origin else ""
    match = re.search(rf"""^{name}\b[^=\n]*= (?:None|["']([^"']*)["'])""", source, re.MULTILINE)
    return (match[1] or "") if match else None


def probe_software() -> Software:
    return Software(
        python=platform.python_version(),
        executable=sys.executable,
        prefix=os.path.realpath(sys.prefix),
        active_environment=(active := os.environ.get("VIRTUAL_ENV") or os.environ.get("CONDA_PREFIX") or None)
        and os.path.realpath(active),
        torch=_assigned("torch", "version.py", "__version__"),
        torchvision=_assigned("torchvision", "version.py", "__version__"),
        ultralytics=_assigned("ultralytics", "__init__.py", "__version__"),
        torch_cuda=_assigned("torch", "version.py", "cuda"),
        torch_rocm=_assigned("torch", "version.py", "hip") or None,
        features=features.names(),
        start_method=os.environ.get("YOLOTUNE_START_METHOD") or multiprocessing.get_all_start_methods()[0],
    )


def _unmet_by_torch() -> str | None:
    """Return torchvision's requirement on torch, if the installed torch does not meet it."""
    from importlib import metadata

    from packaging.requirements import Requirement

    with contextlib.suppress(metadata.PackageNotFoundError, ValueError):
        for needed in map(Requirement, metadata.requires("torchvision") or ()):
            applies = needed.name == "torch" and (needed.marker is None or needed.marker.evaluate({"extra": ""}))
            if applies and not needed.specifier.contains(metadata.version("torch"), prereleases=True):
                return f"torch{needed.specifier}"
    return None


def with_imports_checked(software: Software) -> Software:
    """Import OpenCV, torch and torchvision in a child process, so that a broken one cannot crash this process."""
    try:
        child = subprocess.run([sys.executable, "-c", _IMPORT_CHECK], capture_output=True, text=True, timeout=120)
        errors, cuda, architectures = json.loads(child.stdout.splitlines()[-1])
    except (subprocess.SubprocessError, IndexError, ValueError):
        errors, cuda, architectures = {"torch": "the process died or hung while importing it"}, None, []
    return dataclasses.replace(
        software,
        import_errors=errors,
        cuda_available=cuda,
        torch_architectures=tuple(architectures),
        torchvision_needs=_unmet_by_torch(),
    )

"""Finds what a script needs of an older torch or NumPy. It would fail on that only in validation or at its end."""

import ast
import importlib.metadata
import os
import re
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path

from yolotune.domain.script import FAILS_LATER

TRUSTING = "put TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1 in the environment, if you trust the files that it loads"


def _loads_unsafely(checkout: Path) -> bool:
    """Return whether the script loads its last checkpoint in a way that torch 2.6 and later refuse."""
    file, release = checkout / "utils" / "general.py", importlib.metadata.version("torch").split(".")[:2]
    refused = tuple(map(int, release)) >= (2, 6) and "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD" not in os.environ
    return refused and file.is_file() and bool(re.search(rb"torch\.load\((?!.*weights_only)", file.read_bytes()))


def _absent_from_numpy(file: Path) -> set[str]:
    """Return the names that the file takes from `np`, and that this NumPy lacks. It may choose among them by itself."""
    import numpy

    if re.search(rb"(hasattr|getattr)\(np|np\.__version__", source := file.read_bytes()):
        return set()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        used = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Attribute))
        return {node.attr for node in used if getattr(node.value, "id", "") == "np" and not hasattr(numpy, node.attr)}


def notes(checkout: Path) -> Iterator[str]:
    """Call this in the script's process, once it has imported its modules. `utils` has its loader and its metrics."""
    if _loads_unsafely(checkout):
        yield f"{FAILS_LATER} after training, as this torch refuses its torch.load. To avoid that, {TRUSTING}."
    own = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
    files = {Path(file).resolve() for file in own if isinstance(file, str) and "-packages" not in file}
    for file in sorted(file for file in files if file.is_relative_to(checkout / "utils") and file.suffix == ".py"):
        if absent := ", ".join(f"np.{name}" for name in sorted(_absent_from_numpy(file))):
            yield (
                f"{file.relative_to(checkout)} uses {absent}, which NumPy {importlib.metadata.version('numpy')} lacks. "
                f"{FAILS_LATER} if it gets there: install an older NumPy, or mend that line."
            )

"""Works out what a job is known by, so that the same command finds its run again on any machine."""

import contextlib
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from yolotune.api.start import downloads
from yolotune.dataset import layout
from yolotune.dataset.identity import names_and_contents
from yolotune.domain import objects, records
from yolotune.domain.errors import InputError
from yolotune.domain.machine import Machine
from yolotune.inputs import installed, models, paths
from yolotune.inputs.arguments import job_of
from yolotune.store.run_record import Identity, hash_of

# These say where and for how long a job trains, or what it prints. They may change while it stays the same job.
_FREE = (
    "epochs", "data", "project", "save_dir", "device", "workers", "cache", "exist_ok", "resume", "plots", "verbose",
    "save_period", "mode", "cfg", "task",
)  # fmt: skip


def _portable(key: str, value: Any) -> Any:
    if key in paths.WEIGHTS and isinstance(value, str | Path):
        file = models.stored_weights(str(value)) or Path(paths.canonical(key, str(value)))
        return hash_of(file) or Path(value).name
    if isinstance(value, Path):
        return str(value)
    return records.plain(value) if objects.fits_a_file(value) else re.sub(r" at 0x\w+", "", repr(value))


def _place_of_the_data(args: dict[str, Any]) -> str:
    return str(paths.canonical("data", _portable("data", args.get("data"))))


def _data(args: dict[str, Any]) -> tuple[str, str]:
    job = job_of(args)
    with contextlib.suppress(InputError, OSError):  # the user's code may read a format of its own
        if isinstance(args.get("data"), str | Path):
            found = downloads.read_with_dataset(job, lambda: layout.of_job(job))
            return names_and_contents(found, job.arg("split"))
    return _place_of_the_data(args), ""


def command_line(args: dict[str, Any]) -> list[str]:
    """Return the script's name and own options, which may choose code that no argument shows.

    Those that only set one of the free arguments are left out.
    """
    if not (script := getattr(sys.modules["__main__"], "__file__", None)):
        return []
    values, flags = {str(args[key]) for key in _FREE if key in args}, {key.replace("_", "-") for key in _FREE}
    words = [word for each in sys.argv[1:] for word in each.split("=", 1)]
    is_free = [word.lstrip("-").replace("_", "-") in flags for word in words]
    own = (
        word
        for place, word in enumerate(words)
        if not (is_free[place] or word in values or (place and is_free[place - 1] and not word.startswith("--")))
    )
    return [os.path.basename(script), *own]


def _source_files() -> Iterator[tuple[str, Path]]:
    """Yield the imported modules that lie in the script's folder, or else in the working folder."""
    script = getattr(sys.modules["__main__"], "__file__", "") or ""
    is_ours = "yolotune" in Path(script).parts[-2:]
    home = Path(script).resolve().parent if script and not is_ours else Path.cwd()
    for name, module in sys.modules.copy().items():
        file, package = getattr(module, "__dict__", {}).get("__file__"), name.partition(".")[0]
        if (
            not isinstance(file, str)
            or "-packages" in file
            or "yolotune" in package
            or package in sys.stdlib_module_names
        ):
            continue
        if (path := Path(file).resolve()).is_relative_to(home):
            yield path.relative_to(home).as_posix(), path


def identity_of(args: dict[str, Any], machine: Machine, *more: object) -> Identity:
    """`args` are all of the job's, with its model. `more` is whatever else tells it from another job."""
    downloads.weights(job_of(args))  # as training would, so that the first start finds what later ones do
    defaults, (names, contents) = installed.default_args(), _data(args)
    own = {key: _portable(key, value) for key, value in sorted(args.items()) if key not in _FREE}
    return Identity(
        key=records.digest({key: value for key, value in own.items() if value != defaults.get(key)}, names, more),
        epochs=job_of(args).epochs,
        data=_place_of_the_data(args),
        contents=contents,
        hardware=", ".join([f"{machine.cpu.usable} × {machine.cpu.name}", *(str(gpu.name) for gpu in machine.gpus)]),
        code={name: hash_of(file) for name, file in _source_files()},
    )

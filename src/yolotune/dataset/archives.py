"""Handles datasets that come as one file: an archive or NDJSON. Each is unpacked once, and tracked in our cache."""

import contextlib
import json
import os
import shutil
import tarfile
import zipfile
from pathlib import Path

from filelock import FileLock

from yolotune.domain import errors
from yolotune.domain.errors import InputError, YolotuneError
from yolotune.domain.records import digest
from yolotune.store import folders, locks, writing

WHERE = "where.txt"
"""The file that holds the path of the unpacked dataset. It is written last, when unpacking has finished."""
_ARCHIVES = (".zip", ".tar", ".gz", ".tgz", ".xz", ".bz2", ".txz", ".tbz2")


def is_archive(data: str | Path) -> bool:
    return str(data).lower().endswith(_ARCHIVES) and Path(data).expanduser().is_file()


def is_ndjson(data: str | Path) -> bool:
    return str(data).endswith(".ndjson") and Path(data).expanduser().is_file()


def folder_for(file: Path) -> Path:
    status = file.stat()
    return folders.place("unpacked", digest(os.path.realpath(file), status.st_size, status.st_mtime_ns))


def found(file: Path) -> Path | None:
    """Return where this file was unpacked, or None if it has not been."""
    note = folder_for(file) / WHERE
    return place if note.is_file() and (place := Path(note.read_text(encoding="utf-8"))).exists() else None


def remember(file: Path, place: Path) -> None:
    writing.write_atomically(folder_for(file) / WHERE, str(place))


def needs_the_network(ndjson: Path) -> bool:
    try:
        with ndjson.open(encoding="utf-8") as lines:
            records = (json.loads(line) for line in lines if line.strip())
            return not next(records).get("path") and any("://" in str(each.get("url")) for each in records)
    except (ValueError, AttributeError, StopIteration) as error:
        raise InputError(
            f"{ndjson} is not NDJSON as Ultralytics reads it: {error}.",
            "Save it as UTF-8 without a byte-order mark, with one JSON object on each line.",
        ) from None


def _extract(file: Path, folder: Path) -> None:
    try:
        if zipfile.is_zipfile(file):
            with zipfile.ZipFile(file) as zipped:
                zipped.extractall(folder, [name for name in zipped.namelist() if "__MACOSX" not in name])
        else:
            with tarfile.open(file) as tarred:
                tarred.extractall(folder, filter="data")
    except (zipfile.BadZipFile, tarfile.TarError, EOFError, RuntimeError) as error:
        shutil.rmtree(folder, ignore_errors=True)
        raise InputError(
            f"Cannot unpack {file}: {str(error).splitlines()[0]}",
            "Download it again, or unpack it and name its data.yaml.",
        ) from None
    except OSError as error:
        shutil.rmtree(folder, ignore_errors=True)
        raise YolotuneError(
            f"Cannot unpack {file} in {folder.parent}: {error.strerror or error}.",
            f"{errors.remedy(error)} YOLOTUNE_CACHE names another folder.",
        ) from None


def kept_unpacked(data: str | Path) -> contextlib.AbstractContextManager[None]:
    """Keep the dataset's unpacked files from being cleared during the block. Only an archive or NDJSON has any."""
    if is_archive(data) or is_ndjson(data):
        return locks.using(folder_for(Path(data).expanduser()), create=True)
    return contextlib.nullcontext()


def unpacked(archive: Path) -> Path:
    """Unpack the archive unless that is done. Return its single top folder, or else the folder with its contents."""
    home = folder_for(archive)
    home.mkdir(parents=True, exist_ok=True)
    with FileLock(home / "lock"):
        if not (place := found(archive)):
            shutil.rmtree(folder := home / archive.name.partition(".")[0], ignore_errors=True)
            _extract(archive, folder)
            tops = list(folder.iterdir())
            remember(archive, place := tops[0] if len(tops) == 1 and tops[0].is_dir() else folder)
    return place

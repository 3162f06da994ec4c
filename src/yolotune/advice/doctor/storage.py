"""Rules about the storage that holds the dataset."""

import shlex

from yolotune.advice.doctor.case import Case, Diagnosis
from yolotune.advice.recommend import estimated_rates
from yolotune.domain.trial import STRESS_TEST
from yolotune.domain.units import MIB, size

_KINDS = {
    "network": "a network file system",
    "fuse": "a FUSE mount",
    "cloud": "a cloud drive",
    "spinning": "a spinning disk",
}


def _shortfall(case: Case, seconds: float) -> str | None:
    """Describe a loading step that takes `seconds` per image, if it supplies under twice the device's rate."""
    measured = next((trial.costs.device for trial in case.trials if trial.costs and trial.purpose != STRESS_TEST), None)
    device = measured or estimated_rates(case, case.settings).device(case.settings)
    supply = max(1, case.settings.workers) * case.settings.ranks / seconds
    if (
        case.dataset
        and case.settings.cache == "none"
        and not case.resident(case.settings.rank_batch)
        and supply < 2 / device
    ):
        return (
            f"at most {supply:.0f} images/s, "
            f"where the device takes {'' if measured else 'an estimated '}{1 / device:.0f}"
        )
    return None


def slow_storage(case: Case) -> Diagnosis:
    if case.storage.slow:
        message = (
            f"The dataset is on {_KINDS[case.storage.kind]} ({case.storage.filesystem}), "
            "where small random reads are slow."
        )
        return "warning", message, case.stage_command
    return None


def overlay_storage(case: Case) -> Diagnosis:
    if case.storage.kind == "overlay":
        message = (
            "The dataset is in the container's overlay file system, where caches written beside it are lost on exit."
        )
        return "info", message, shlex.join(["docker", "run", "-v", f"/host/dataset:{case.data.root}"]) + " ..."
    return None


def slow_reads(case: Case) -> Diagnosis:
    data = case.data
    if data.read_seconds > 0.002 and (short := _shortfall(case, data.read_seconds)):
        rate = data.mean_file_bytes / data.read_seconds / MIB
        return (
            "warning",
            f"Reading took {1000 * data.read_seconds:.1f} ms an image ({rate:.0f} MiB/s): {short}.",
            case.stage_command,
        )
    return None


def slow_decoding(case: Case) -> Diagnosis:
    if short := _shortfall(case, case.data.decode_seconds):
        fix = case.stage_command if case.staged_share < 0.5 else case.command("sweep")
        return "warning", f"Decoding took {1000 * case.data.decode_seconds:.1f} ms an image: {short}.", fix
    return None


def strict_atime(case: Case) -> Diagnosis:
    if case.storage.strict_atime and case.storage.kind in {"local", "spinning"}:
        fix = shlex.join(["sudo", "mount", "-o", "remount,noatime", case.storage.mount or ""])
        return "info", f"{case.storage.mount} records every read as a write of the file's access time.", fix
    return None


def small_read_ahead(case: Case) -> Diagnosis:
    disk, file_kb = case.storage, case.data.mean_file_bytes / 1024
    if disk.kind == "spinning" and disk.read_ahead_kb is not None and 4 * disk.read_ahead_kb < file_kb:
        message = (
            f"The disk reads ahead {disk.read_ahead_kb} KiB, and an image has {file_kb:.0f} KiB: "
            "each takes several requests."
        )
        return "info", message, shlex.join(["sudo", "blockdev", "--setra", str(2 * int(file_kb)), disk.device or ""])
    return None


def exceeds_page_cache(case: Case) -> Diagnosis:
    total, free = case.data.images * case.data.mean_file_bytes, case.machine.memory.available_bytes
    if case.dataset and total > free:
        message = (
            f"The images ({size(total)}) do not fit in free RAM ({size(free)}), so every epoch reads them from disk."
        )
        return "warning" if case.storage.slow else "info", message, case.stage_command
    return None

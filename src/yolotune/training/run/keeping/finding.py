"""Finds a job's run, and what is left to do for it. A job without one gets a folder."""

import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from yolotune.domain.errors import InputError
from yolotune.store import locks
from yolotune.store.run_record import RUN_RECORD, Identity, RunRecord, hash_of, read_record, write_record
from yolotune.training.compat import runs
from yolotune.training.run.keeping import state_file
from yolotune.training.run.resume import files_of_runs

Say = Callable[[str], None]
_HIDDEN = ".yolotune-new-"


@dataclass(frozen=True)
class Found:
    folder: Path
    record: RunRecord | None
    stands: Literal["at its start", "at its state", "at its checkpoint", "finished"]
    epochs: int = 0
    """Those that it was to train for."""
    done: int = 0
    batch: int | None = None
    results: bytes | None = None
    lost: str = ""
    """Why its state cannot be used."""

    @property
    def last(self) -> Path:
        return self.folder / "weights" / "last.pt"


def _looked_at(folder: Path, record: RunRecord | None) -> Found:
    known = record and record.identity
    found = Found(folder, record, "at its start", known.epochs if known else 0)
    try:
        state = state_file.read(folder)
    except state_file.Unusable as error:
        found = replace(found, lost=f"{state_file.NAME} {error}")
    else:
        stands: Any = "finished" if state.results else "at its state"
        return Found(folder, record, stands, state.epochs, state.epochs_done, state.batch, state.results)
    if hash_of(found.last) in {"", known and known.inherited}:
        return found
    args, finished = runs.checkpoint_state(found.last)
    epochs = found.epochs if args.get("time") and known else args.get("epochs", 0)
    return replace(
        found,
        stands="finished" if finished else "at its checkpoint",
        epochs=epochs,
        done=epochs,
        batch=args.get("batch"),
    )


def _is_this_job(record: RunRecord, wanted: RunRecord) -> bool:
    assert wanted.identity
    if not (known := record.identity):  # it was started without keeping its state
        return (record.file, record.job, record.given) == (wanted.file, wanted.job, wanted.given)
    same_data = known.contents == wanted.identity.contents or known.data == wanted.identity.data
    return known.key == wanted.identity.key and same_data


def _fits(found: Found, wanted: Identity) -> bool:
    assert found.record
    if found.stands != "finished":
        return found.epochs == wanted.epochs
    known = found.record.identity
    return bool(known and known.contents == wanted.contents and found.epochs <= wanted.epochs)


def earlier_run(args: dict[str, Any], wanted: RunRecord, say: Say) -> Found | None:
    """Return the job's own run, if it has one. A finished run with fewer epochs is one, and is to be extended."""
    identity = wanted.identity
    assert identity
    files = [*files_of_runs(args, RUN_RECORD)]
    if args.get("save_dir"):  # if that was taken, the run lies beside it
        files += Path(args["save_dir"]).parent.glob(f"*/{RUN_RECORD}")
    folders = sorted({file.parent.resolve() for file in files})
    folders = [folder for folder in folders if not folder.parent.name.startswith(_HIDDEN)]
    records = {folder: record for folder in folders if (record := read_record(folder))}
    own = [_looked_at(folder, record) for folder, record in records.items() if _is_this_job(record, wanted)]
    fitting = [each for each in own if _fits(each, identity)]
    fitting = [each for each in fitting if each.epochs == identity.epochs] or fitting
    if len(fitting) > 1:
        lines = [f"  {each.folder}  ({'finished' if each.stands == 'finished' else 'unfinished'})" for each in fitting]
        raise InputError(
            "\n".join(["Any of these runs may be this job's:", *lines]),
            "Move all but one out of the project's folder, or give the job another name=.",
        )
    for each in () if fitting else own:
        if each.stands != "finished":
            say(f"The unfinished run in {each.folder} has epochs={each.epochs}, so it is another job's.")
    if fitting and os.environ.get("RANK", "0") == "0" and locks.is_in_use(fitting[0].folder):
        raise InputError(f"The run in {fitting[0].folder} is still training.", "Wait for it, or stop it first.")
    return fitting[0] if fitting else None


def _holds_an_unfinished_run(folder: Path) -> bool:
    try:
        stands = _looked_at(folder, read_record(folder)).stands
    except InputError:  # a checkpoint that cannot be read may still be mended
        return True
    return stands not in {"at its start", "finished"} or locks.is_in_use(folder)


def new_run(args: dict[str, Any], record: RunRecord, say: Say) -> Found:
    """Make the folder that Ultralytics would use, with the record in it from the first moment."""
    assert record.identity
    project = runs.runs_folder(args.get("project"), args.get("task", "detect"))
    wanted = Path(args.get("save_dir") or project / str(args.get("name") or "train")).absolute()
    if wanted.is_dir() and (args.get("save_dir") or args.get("exist_ok")):
        if not _holds_an_unfinished_run(wanted):
            (wanted / state_file.NAME).unlink(missing_ok=True)
            identity = replace(record.identity, inherited=hash_of(wanted / "weights" / "last.pt"))
            write_record(wanted, record := replace(record, identity=identity))
            return Found(wanted, record, "at its start")
        say(f"{wanted} holds another job's unfinished run, so this one trains in a new folder.")
    wanted.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=wanted.parent, prefix=_HIDDEN) as hidden:
        write_record(ready := Path(hidden, "run"), record)
        return Found(runs.renamed_to_unused(ready, wanted), record, "at its start")

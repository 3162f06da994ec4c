"""Learns the job of a standalone script, by running it up to its first dataset."""

import itertools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from yolotune.api.start.prepare import job_arguments
from yolotune.dataset.layout import of_job
from yolotune.domain import records
from yolotune.domain.errors import InputError
from yolotune.domain.job import Job
from yolotune.domain.machine import Machine
from yolotune.domain.protocol import FENCED, Survey
from yolotune.domain.script import Script
from yolotune.inputs.arguments import build_job
from yolotune.probe import probe_machine
from yolotune.tuning.measure.children import Children, trial_pool
from yolotune.tuning.measure.supervisor import ChildTaskFailed, child_task

_PATIENCE = 120  # seconds for a script to reach its dataset; it takes under ten, unless it imports from a slow disk


def given_job(script: str | Path, flags: Sequence[str], data: str | Path | None, **others: Any) -> Job:
    """Return what is known before the script has run. `others` are our options that its own flags replace."""
    if not os.path.isfile(path := os.path.expanduser(script)):
        raise InputError(f"There is no script at {os.path.abspath(path)}.", "Name its train.py, in its own checkout.")
    for name in (name for name, value in others.items() if value not in (None, {})):
        what = "key=value arguments" if name == "args" else f"--{name}"
        raise InputError(f"With --script, the script's own flags take the place of {what}.", "Put them after a `--`.")
    words = [part for word in map(str, flags) for part in (word.split("=", 1) if word[:7] == "--data=" else [word])]
    named = next((value for word, value in itertools.pairwise(words) if word == "--data"), None)
    if data and named and Path(data).resolve() != Path(named).resolve():
        raise InputError(f"Two datasets are named: {data} and {named}.", "Drop one.")
    if not (data := data or named):
        raise InputError("No dataset was given.", "Name the data.yaml that the script trains on.")
    folders = Path(path).resolve().parents[:2]  # as in segment/train.py
    checkout = next((each for each in folders if (each / "utils").is_dir()), folders[0])
    job = Job(path, str(data), script=Script(path, str(checkout), tuple(words)))
    # Before the script does, which would run the file's `download:` entry if images were missing.
    return Job(path, str(of_job(job).data), script=job.script)


def surveyed(given: Job, machine: Machine, scratch: Path, children: Children) -> Survey:
    assert given.script
    (scratch / FENCED).write_text("[]")
    try:
        return records.load(Survey, child_task(children, machine, "survey", {"job": given}, _PATIENCE))
    except ChildTaskFailed as error:
        if error.status not in {"budget", "timeout"}:
            raise
    cause = f"{given.script.path} did not reach a torch DataLoader within {_PATIENCE} s, or stood still."
    raise InputError(cause, "Check that it trains by itself, and waits for no input.")


def job_and_size(
    data: str | Path | None,
    args: dict[str, Any],
    named: dict[str, Any],
    script: str | Path | None,
    flags: Sequence[str],
) -> tuple[Job, int | None]:
    """Return the job of a command that runs no trials, and for a script also its model's number of weights."""
    if not script:
        return build_job(data, job_arguments(args, **named)), None
    given = given_job(script, flags, data, args=args, **named)
    with trial_pool(fresh=True) as (scratch, children):
        survey = surveyed(given, probe_machine(), scratch, children)
    assert survey.job
    return survey.job, survey.parameters

"""Turns a run into one that keeps its state, and that goes on where the same job's earlier run has got to."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from yolotune.domain.errors import InputError
from yolotune.domain.messages import say
from yolotune.store.run_record import Identity
from yolotune.training.run.keeping import finding
from yolotune.training.run.keeping.finding import Found
from yolotune.training.run.keeping.keeper import Keeping
from yolotune.training.run.launcher import Run


def _say_if_the_code_changed(found: Found, identity: Identity) -> None:
    before = found.record.identity.code if found.record and found.record.identity else {}
    if edited := sorted(name for name in before.keys() & identity.code.keys() if before[name] != identity.code[name]):
        say(f"The code has changed since that run was last started: {', '.join(edited)}.")


def is_left_alone(found: Found | None, identity: Identity) -> bool:
    """Return whether the job's run has finished and is not to be extended, and say so."""
    if not found or found.stands != "finished":
        return False
    if found.done < found.epochs:
        say(f"The run in {found.folder} ended early, after {found.done} epochs, and is left as it is.")
    elif found.epochs == identity.epochs:
        say(f"The run in {found.folder} has finished, and is left as it is.")
    elif found.lost:
        raise InputError(
            f"The finished run in {found.folder} cannot be extended, as its {found.lost}.",
            f"To train its weights further, give model={found.last}.",
        )
    else:
        return False
    _say_if_the_code_changed(found, identity)
    return True


def _announce(found: Found, identity: Identity) -> None:
    if found.stands == "finished":
        say(f"Extending the run in {found.folder} from {found.epochs} epochs to {identity.epochs}.")
    elif found.stands == "at its state":
        say(f"Going on with the run in {found.folder}, after epoch {found.done}.")
    elif found.stands == "at its checkpoint":
        say(f"Going on with the run in {found.folder} by Ultralytics' resume, which is not exact: its {found.lost}.")
    else:
        say(f"The run in {found.folder} had not finished an epoch, and starts again.")
    _say_if_the_code_changed(found, identity)


def kept(run: Run, args: dict[str, Any], identity: Identity, found: Found | None) -> Run:
    """Return the run in the folder of `found`, or in a new one. `args` are all of the job's."""
    assert run.record
    record, settings = replace(run.record, identity=identity), run.plan.settings
    if found:
        _announce(found, identity)
        assert found.record
        inherited = found.record.identity.inherited if found.record.identity else ""
        record = replace(record, identity=replace(identity, inherited=inherited))
        if settings and found.record.identity and found.record.identity.hardware == identity.hardware:
            record = replace(record, turned_off=found.record.turned_off)  # they stay off, as in an unbroken run
            still_on = tuple(name for name in settings.accelerations if name not in found.record.turned_off)
            settings = settings.but(accelerations=still_on)
    elif os.environ.get("RANK", "0") == "0":
        found = finding.new_run(args, record, say)
        record = found.record or record
    else:  # under torchrun, the first rank makes the folder
        found = Found(Path(), None, "at its start")
    own: dict[str, Any] = {"save_dir": str(found.folder)} if found.record else {}
    if found.batch:  # as AutoBatch chose it, or as running out of memory halved it
        own["batch"], settings = found.batch, settings and settings.but(batch=found.batch)
    own["resume"] = found.stands == "at its checkpoint" and str(found.last)
    conditions = {"the hardware": identity.hardware, "the dataset": identity.contents}
    keeping = Keeping(found.folder, found.stands in {"at its state", "finished"}, conditions)
    plan = replace(run.plan, train=run.plan.train | own, settings=settings)
    return replace(run, plan=plan, record=record, keeping=keeping)

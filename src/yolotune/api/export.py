"""`yolotune export`: turns a config or a plan into a command or a script."""

from pathlib import Path

from yolotune.domain.errors import InputError
from yolotune.report.export import FORMS
from yolotune.store.plans import read_plan


def export(file: Path, form: str) -> str:
    plan = read_plan(file)
    if form not in FORMS:
        raise InputError(f"{form!r} is not a form to export to.", f"Choose among {', '.join(FORMS)}.")
    return FORMS[form](plan, file.absolute()) + "\n"

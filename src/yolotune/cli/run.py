"""The run command."""

import platform
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from yolotune.cli import signals
from yolotune.cli.options import Allow, Budget, Fresh
from yolotune.domain.errors import InputError
from yolotune.domain.messages import say
from yolotune.domain.shell import Shell


class HandOver(BaseException):
    """Raised to run `rest` outside typer, which would otherwise handle the script's exceptions as its own."""

    def __init__(self, rest: Callable[[], None]) -> None:
        self.rest = rest


def run(
    script: Annotated[str, Argument(metavar="SCRIPT.py", help="Your training script, as it is.")],
    arguments: Annotated[list[str] | None, Argument(help="The script's own.")] = None,
    plan: Annotated[Path | None, Option(help="Take the settings of this config or plan, and do not tune.")] = None,
    budget: Budget = None,
    fresh: Fresh = False,
    allow: Allow = None,
    resume: Annotated[
        bool, Option("--resume", help="Go on with each training where it was stopped, and leave finished ones alone.")
    ] = False,
) -> None:
    """Run your own training script, with each model.train(...) in it made faster."""
    from yolotune.api.run import execute, intercept
    from yolotune.api.run.run_options import RunOptions

    def pin(file: Path) -> str:
        return Shell(platform.system()).command(["yolotune", "run", "--plan", str(file), script, *(arguments or ())])

    def rest() -> None:
        signals.restore_default_handlers()
        execute.execute(script, arguments or ())
        if not (intercept.calls or standalone):
            say(f"{script} did not call model.train(...) in this process.")

    execute.check(script)
    standalone = execute.is_standalone(script)
    if resume and standalone:
        raise InputError(f"{script} trains by itself, so yolotune cannot keep its state.", "Use its own --resume.")
    if standalone:
        words = ["yolotune", "sweep", "--script", script, "--", *(arguments or ["--data", "DATA"])]
        say(f"{script} trains by itself, and runs as it is. To tune it: {Shell(platform.system()).command(words)}")
    intercept.intercept(
        RunOptions(pin, resume=resume, is_a_script=True, **intercept.checked(plan, budget, fresh, allow))
    )
    raise HandOver(rest)

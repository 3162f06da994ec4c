"""The entry point: gathers the commands, and turns errors and signals into exit codes."""

import io
import os
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from yolotune.cli import cache, diagnostics, results, run, signals, sweep, train
from yolotune.domain import VERSION
from yolotune.domain.errors import YolotuneError
from yolotune.domain.messages import say
from yolotune.domain.shell import printable

_NEED_ULTRALYTICS = ("train", "sweep", "verify", "recommend", "doctor", "stage", "estimate", "explain")

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
app.command(context_settings={"allow_interspersed_args": False})(run.run)  # later options go to the script
app.command()(train.train)
app.command()(diagnostics.probe)
app.command()(diagnostics.recommend)
app.command()(sweep.sweep)
app.command()(diagnostics.estimate)
app.command()(diagnostics.explain)
app.command()(train.verify)
app.command()(train.stage)
app.command(context_settings={"ignore_unknown_options": True})(
    diagnostics.doctor
)  # it explains flags that do not exist
app.command()(results.report)
app.command()(results.compare)
app.command()(results.export)
app.command()(cache.cache)


def _version(asked: bool) -> None:
    if asked:
        print(f"yolotune {VERSION}")
        raise typer.Exit


@app.callback()
def _root(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", callback=_version, help="Show the version.")] = False,
) -> None:
    """Make Ultralytics YOLO training as fast as this machine allows."""
    from yolotune.store import scratch

    scratch.clear_abandoned()
    # Research repositories often keep a modified Ultralytics beside their scripts. Under `run`, the script decides.
    if context.invoked_subcommand in _NEED_ULTRALYTICS and os.path.isfile("ultralytics/cfg/default.yaml"):
        say("Using the Ultralytics in this folder, as a script here would.")
        sys.path.insert(0, os.getcwd())


def _parse_and_run() -> Callable[[], None] | None:
    """Run the command. Return any work that it hands over to be run outside typer."""
    try:
        app(prog_name="yolotune")
    except run.HandOver as handed:
        return handed.rest
    return None


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # a legacy code page must not turn "×" into a crash
            stream.reconfigure(errors="backslashreplace")
    signals.unwind_on_signals()
    try:
        if rest := _parse_and_run():
            rest()
            sys.exit(0)
    except KeyboardInterrupt:
        sys.exit(130)
    except (YolotuneError, OSError) as error:
        if os.environ.get("YOLOTUNE_DEBUG"):
            raise
        from yolotune.domain.errors import remedy

        known = error if isinstance(error, YolotuneError) else YolotuneError(f"{error}.", remedy(error))
        print(*map(printable, f"Error: {known}".split("\n")), sep="\n", file=sys.stderr)
        sys.exit(known.exit_code)

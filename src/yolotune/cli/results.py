"""The commands that work on a sweep's files: report, compare and export."""

import io
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from yolotune.cli.options import Cpus, DataThere, Force, Gpu, GpuMemory, Gpus, Json, MachineFile, Ram, Shm, print_json
from yolotune.domain.errors import InputError, YolotuneError


def report(
    result: Annotated[Path, Argument(help="A sweep's .json file.")],
    out: Annotated[Path | None, Option(help="The page; beside the result by default.")] = None,
    force: Force = False,
) -> None:
    """Write a sweep's result as one self-contained HTML page."""
    from yolotune.api import report as api
    from yolotune.report.terminal import Screen

    Screen().line(f"Wrote {api.report(result, out, force)}")


def compare(
    results: Annotated[list[Path], Argument(help="Sweeps' .json files. The first is the reference.")],
    price: Annotated[
        list[str] | None, Option(help="One for each result: 2.5/h for an hour, 1600/buy for a purchase.")
    ] = None,
    min_ratio: Annotated[
        float | None, Option(help="Exit 1 if any throughput is below this share of the first.")
    ] = None,
    form: Annotated[str, Option("--format", help="table, markdown, csv or json.")] = "table",
    json: Json = False,
) -> None:
    """Set results from several machines side by side."""
    from yolotune.api import compare as api
    from yolotune.report import compare as comparison
    from yolotune.report.terminal import Screen

    if form not in {"table", "markdown", "csv", "json"}:
        raise InputError(f"{form!r} is not a format.", "Choose among table, markdown, csv and json.")
    if min_ratio is not None and (len(results) < 2 or not min_ratio > 0):
        raise InputError(
            "--min-ratio needs two results and a ratio above 0.", "Write: compare stored.json new.json --min-ratio 0.9"
        )
    rows, warnings = api.compare(results, price or [])
    if json or form == "json":
        print_json({"results": rows, "warnings": warnings})
    elif form == "table":
        header, *lines = comparison.grid(rows)
        Screen().table(header, lines)
    else:
        sys.stdout.write((comparison.as_csv if form == "csv" else comparison.as_markdown)(rows))
    if warnings:  # printed last, so that the user sees them
        unchecked = ", and --min-ratio says nothing about the machines" * bool(min_ratio)
        Screen(stderr=True).line(f"WARNING: THESE ARE DIFFERENT JOBS. The ratios mix that in{unchecked}.", "bold red")
        for warning in warnings:
            Screen(stderr=True).line(f"  {warning}", "yellow")
    if min_ratio and (slow := next((row for row in rows[1:] if (row.ratio or 0) < min_ratio), None)):
        cause = (
            f"{slow.name} reaches {slow.ratio or 0:.2f}× the throughput of {rows[0].name}, "
            f"below --min-ratio {min_ratio:g}."
        )
        raise YolotuneError(cause, "Compare the two reports, and run `yolotune doctor`.")


def export(
    file: Annotated[Path, Argument(help="A config or a plan.")],
    to: Annotated[str, Option(help="yolo, python, yolov5, yolov9, docker or slurm.")],
    words: Annotated[
        list[str] | None, Argument(metavar="[key=value]...", help="Ultralytics arguments, which override the file's.")
    ] = None,
    machine: MachineFile = None,
    cpus: Cpus = None,
    ram: Ram = None,
    shm: Shm = None,
    gpus: Gpus = None,
    gpu: Gpu = None,
    gpu_memory: GpuMemory = None,
    data_there: DataThere = None,
) -> None:
    """Print a config or a plan as a command or a script, for this machine or another."""
    from yolotune.api import export as api
    from yolotune.api.start.other_machine import OtherMachine
    from yolotune.inputs.arguments import parse_pairs

    other = OtherMachine(machine, cpus, ram, shm, gpus, gpu, gpu_memory, data_there)
    text = api.export(file, to, parse_pairs(words or []), other)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a script must keep its names, whatever the locale can show
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    sys.stdout.write(text)

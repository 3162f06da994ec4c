"""Builds the table of `yolotune compare`: results from several machines, side by side."""

import csv
import io
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from yolotune.domain.errors import InputError
from yolotune.domain.result import Result
from yolotune.domain.shell import printable
from yolotune.domain.trial import STRESS_TEST
from yolotune.domain.units import duration, size
from yolotune.tuning.predict import footprint

LIFETIME_HOURS = 3 * 365 * 24


@dataclass(frozen=True)
class Row:
    """The figures for one result's plan. A purchase price is spread over `LIFETIME_HOURS` of use."""

    name: str
    machine: str
    images_per_second: float | None = None
    ratio: float | None = None
    largest_stable_batch: int | None = None
    peak_ram_bytes: int | None = None
    peak_gpu_bytes: int | None = None
    images_per_joule: float | None = None
    celsius: float | None = None
    job_seconds: float | None = None
    job_cost: float | None = None
    images_per_unit_cost: float | None = None
    model: str | None = None
    imgsz: int | None = None


_SHOWN: dict[str, tuple[str, Callable[[Any], str]]] = {
    "machine": ("machine", str),
    "model": ("model", str),
    "imgsz": ("imgsz", str),
    "images_per_second": ("images/s", "{:.1f}".format),
    "ratio": ("against the first", "{:.2f}×".format),
    "largest_stable_batch": ("largest stable batch tried", str),
    "peak_ram_bytes": ("peak RAM", size),
    "peak_gpu_bytes": ("peak GPU memory", size),
    "images_per_joule": ("images per joule (GPU)", "{:.2f}".format),
    "celsius": ("GPU temperature", "{:.0f} °C".format),
    "job_seconds": ("whole job (projected)", duration),
    "job_cost": ("its cost (projected)", "{:.3g}".format),
    "images_per_unit_cost": ("images per unit of money", "{:,.0f}".format),
}


def hourly_prices(given: Sequence[str], results: int) -> list[float | None]:
    """Parse one price per result into a price per hour: `2.5` or `2.5/h`, `1600/buy` for a purchase, `-` for none."""
    prices: list[float | None] = []
    for word in (part.strip() for text in given for part in text.split(",")):
        match = re.fullmatch(r"(\d+(?:\.\d+)?)(/h|/buy)?", word)
        if word != "-" and not (match and 0 < float(match[1]) < math.inf):
            raise InputError(f"{word!r} is not a price.", "Write 2.5/h for an hour or 1600/buy for a purchase.")
        prices.append(float(match[1]) / (LIFETIME_HOURS if match[2] == "/buy" else 1) if match else None)
    if prices and len(prices) != results:
        raise InputError(f"There are {len(prices)} prices for {results} results.", "Give one for each, or - for none.")
    return prices or [None] * results


def _row(name: str, result: Result, hourly: float | None, first: float | None) -> Row:
    plan, label = result.plan, result.machine.label + " (simulated)" * result.simulated
    model = PurePath(result.job.model).name
    if not (plan and plan.images_per_second and plan.job_seconds):
        return Row(name, label, model=model, imgsz=result.job.imgsz)
    own = [trial for trial in result.trials if trial.ok and trial.requested == plan.settings]
    failed = {trial.requested for trial in result.trials if not trial.ok and trial.status != "budget"}
    ran = {trial.requested for trial in result.trials if trial.ok} - failed
    stable = [s.batch for s in ran if not footprint.misfit(result, s, result.headroom, result.trials)]
    readings = [(t.images_per_second or 0, t.telemetry) for t in own if t.telemetry and t.purpose != STRESS_TEST]
    powered = [(rate, reading.watts) for rate, reading in readings if reading.watts]
    return Row(
        name=name,
        machine=label,
        images_per_second=plan.images_per_second,
        ratio=plan.images_per_second / first if first else None,
        largest_stable_batch=max(stable, default=plan.settings.batch),
        peak_ram_bytes=max((t.peak_ram_bytes for t in own if t.peak_ram_bytes), default=None),
        peak_gpu_bytes=max((t.peak_gpu_bytes for t in own if t.peak_gpu_bytes), default=None),
        images_per_joule=sum(rate for rate, _ in powered) / sum(watts for _, watts in powered) if powered else None,
        celsius=max((reading.celsius for _, reading in readings if reading.celsius), default=None),
        job_seconds=plan.job_seconds,
        job_cost=hourly and hourly * plan.job_seconds / 3600,
        images_per_unit_cost=hourly and plan.images_per_second * 3600 / hourly,
        model=model,
        imgsz=result.job.imgsz,
    )


def rows(results: Sequence[tuple[str, Result]], prices: Sequence[float | None]) -> list[Row]:
    first = results[0][1].plan.images_per_second if results[0][1].plan else None
    return [_row(name, result, price, first) for (name, result), price in zip(results, prices, strict=True)]


def differences(results: Sequence[Result]) -> list[str]:
    tuned = {"workers", "batch", "cache", "amp", "project", "name", "exist_ok"}
    facts: dict[str, Callable[[Result], object]] = {
        "model": lambda r: PurePath(r.job.model).name,
        "imgsz": lambda r: r.job.imgsz,
        "task": lambda r: r.job.task,
        "trainer": lambda r: r.job.trainer,
        "epochs": lambda r: r.job.epochs,
        "dataset": lambda r: (
            f"{r.data.train_images}+{r.data.val_images} images of {r.data.classes} classes, {r.data.long_side:.0f} px"
        ),
        "arguments": lambda r: {key: r.job.args[key] for key in sorted(r.job.args.keys() - tuned)},
    }
    seen = {name: list(dict.fromkeys(str(fact(result)) for result in results)) for name, fact in facts.items()}
    return [
        f"The jobs differ in {name}: {' against '.join(values)}." for name, values in seen.items() if len(values) > 1
    ]


def grid(table: Sequence[Row]) -> list[list[str]]:
    """Return a header line, then a line for each figure that at least one result has."""
    lines = [["", *(row.name for row in table)]]
    for key, (label, show) in _SHOWN.items():
        values = [getattr(row, key) for row in table]
        if any(value is not None for value in values):
            lines.append([label, *("unknown" if value is None else show(value) for value in values)])
    return lines


def as_markdown(table: Sequence[Row]) -> str:
    header, *lines = (
        [re.sub(r"([\\`*_|<>\[\]&~$])", r"\\\1", printable(cell)) for cell in line] for line in grid(table)
    )
    return "".join(f"| {' | '.join(line)} |\n" for line in (header, ["---"] * len(header), *lines))


def as_csv(table: Sequence[Row]) -> str:
    """Format the table as CSV. A cell that starts like a formula gets an apostrophe, so spreadsheets do not run it."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(Row.__dataclass_fields__)
    for row in table:
        cells = (printable(cell) if isinstance(cell, str) else cell for cell in vars(row).values())
        writer.writerow(
            "'" + cell if isinstance(cell, str) and re.match(r"\s*[=+\-@]", cell) else cell for cell in cells
        )
    return text.getvalue()

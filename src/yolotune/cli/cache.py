"""The cache command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from yolotune.cli.options import Json, print_json


def cache(
    kinds: Annotated[
        list[str] | None,
        Argument(
            metavar="[KIND]...",
            help="Any of images, scans, staged, unpacked, sweeps, plans, winners, timings and demo; all by default.",
        ),
    ] = None,
    clear: Annotated[bool, Option("--clear", help="Delete them, except what a job is using.")] = False,
    json: Json = False,
) -> None:
    """List, or clear, what yolotune keeps: decoded images, staged copies and the records of sweeps."""
    from yolotune.api import cache as api
    from yolotune.domain.units import size
    from yolotune.report.terminal import Screen

    found, screen = api.cache(kinds or (), clear), Screen(stderr=json)
    rows = [
        (each.kind, Path(each.path).name, size(each.bytes), each.changed[:10], each.reason and f"kept: {each.reason}")
        for each in found.entries
    ]
    if rows:
        screen.table(("kind", "name", "size", "changed", ""), rows)
    total = size(sum(each.bytes for each in found.entries if each.removed == clear))
    screen.line(f"Freed {total} in {found.folder}" if clear else f"{total} in {found.folder}")
    if rows and not clear:
        screen.line("--clear deletes them. Each is made again when it is needed.")
    if json:
        print_json(found)

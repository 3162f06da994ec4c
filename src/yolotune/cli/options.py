"""Options that several commands share."""

import os
import sys
from typing import Annotated, Any

from typer import Argument, Option

_JOB = "The job"

Words = Annotated[
    list[str] | None,
    Argument(metavar="[DATA] [key=value]...", help="A data.yaml or a dataset folder, and any Ultralytics arguments."),
]
Model = Annotated[str | None, Option(help="A name such as yolo11n.pt, or a .pt or .yaml file.", rich_help_panel=_JOB)]
Imgsz = Annotated[int | None, Option(help="Image size; 640 by default.", rich_help_panel=_JOB)]
Epochs = Annotated[int | None, Option(help="Epochs of the real run; 100 by default.", rich_help_panel=_JOB)]
Device = Annotated[str | None, Option(help="cpu, mps, 0 or 0,1; the freest GPU by default.", rich_help_panel=_JOB)]
Json = Annotated[bool, Option("--json", help="Print JSON, and nothing else, on standard output.")]
Budget = Annotated[
    str | None, Option(help="The time for tuning, such as 3m; by default 5% of the job, and 5m at most.")
]
Fresh = Annotated[bool, Option("--fresh", help="Tune again, even if a plan is stored for this job.")]
Allow = Annotated[
    str | None,
    Option(
        metavar="nothing|rounding|settings",
        help="What may change in the training: no bit of the weights, only their rounding, or batch, workers and "
        "precision too. By default rounding, and settings for a sweep or with a plan of yours.",
    ),
]
Force = Annotated[bool, Option("--force", help="Overwrite files that yolotune did not write.")]


def split_words(words: list[str] | None) -> tuple[str | None, dict[str, Any]]:
    """Split the words into DATA and `key=value` arguments. DATA is the first, unless it is a pair and not a file."""
    from yolotune.inputs.arguments import parse_pairs

    first, *rest = words or [""]
    key, equals, _ = first.partition("=")
    if first and not first.startswith("--") and (not (equals and key.isidentifier()) or os.path.exists(first)):
        return first, parse_pairs(rest)
    return None, parse_pairs(words or [])


def print_json(record: Any) -> None:
    from yolotune.domain.records import to_json

    sys.stdout.write(to_json(record))

"""The commands that answer a question: why is this run slow, and how long would that one take."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from yolotune.cli.common import Device, Epochs, Json, Words, print_json, split_words


def explain(
    run: Annotated[Path | None, Argument(metavar="[RUN_FOLDER]", help="Such as runs/detect/train.")] = None,
    pid: Annotated[int | None, Option(help="Watch this running training instead.")] = None,
    seconds: Annotated[str, Option(help="How long to watch it.")] = "10",
    json: Json = False,
) -> None:
    """Say why a run is slow, from its folder or by watching it."""
    from yolotune import explanation
    from yolotune.report.explanation import show
    from yolotune.report.live import TerminalProgress
    from yolotune.report.terminal import Screen

    with TerminalProgress("Reading the run" if pid is None else f"Watching process {pid}"):
        explained = explanation.explain(run, pid=pid, seconds=seconds)
    if json:
        print_json(explained)
    else:
        show(Screen(), explained)


def estimate(
    words: Words = None,
    model: Annotated[str | None, Option(help="A comma list, such as yolo11n.pt,yolo11s.pt.")] = None,
    imgsz: Annotated[str | None, Option(help="A comma list, such as 320,640.")] = None,
    epochs: Epochs = None,
    device: Device = None,
    deadline: Annotated[str | None, Option(help="Such as 8h: marks the jobs that end in time.")] = None,
    download: Annotated[bool, Option("--download", help="Fetch missing weights and datasets.")] = False,
    json: Json = False,
) -> None:
    """Time several models and image sizes briefly: whether each fits, and how long its job takes."""
    from yolotune.forecast import estimate_jobs
    from yolotune.report.forecast import ForecastProgress, show
    from yolotune.report.terminal import Screen

    data, args = split_words(words)
    with ForecastProgress() as progress:
        forecast = estimate_jobs(
            data, model=model, imgsz=imgsz, epochs=epochs, device=device, args=args,
            deadline=deadline, download=download, progress=progress,
        )  # fmt: skip
    if json:
        print_json(forecast)
    else:
        show(Screen(), forecast)

"""The commands that look without training: probe, recommend and doctor."""

from pathlib import Path
from typing import Annotated

from typer import Option

from yolotune.cli.common import Device, Epochs, Force, Imgsz, Json, Model, Words, print_json, split_words

_OTHER = "Another machine"


def probe(json: Json = False) -> None:
    """Show the CPUs, RAM, shared memory and GPUs that this process can use."""
    from yolotune.probe import probe_machine
    from yolotune.report.terminal import Screen

    (print_json if json else Screen().machine)(probe_machine())


def recommend(
    words: Words = None,
    model: Model = None,
    imgsz: Imgsz = None,
    epochs: Epochs = None,
    device: Device = None,
    cpus: Annotated[int | None, Option(help="Its cores.", rich_help_panel=_OTHER)] = None,
    ram: Annotated[str | None, Option(help="Its RAM, such as 64G.", rich_help_panel=_OTHER)] = None,
    shm: Annotated[str | None, Option(help="Its /dev/shm, such as 64M.", rich_help_panel=_OTHER)] = None,
    gpus: Annotated[int | None, Option(help="How many GPUs the job gets.", rich_help_panel=_OTHER)] = None,
    gpu: Annotated[str | None, Option(help='Its GPU, such as T4 or "RTX 4090".', rich_help_panel=_OTHER)] = None,
    gpu_memory: Annotated[str | None, Option(help="Each GPU's memory, such as 24G.", rich_help_panel=_OTHER)] = None,
    out: Annotated[Path | None, Option(help="Write the estimate as a config.")] = None,
    force: Force = False,
    json: Json = False,
) -> None:
    """Estimate workers, batch, cache and AMP at once, without training."""
    from yolotune import estimate
    from yolotune.report.terminal import Screen

    data, args = split_words(words)
    advice = estimate.recommend(
        data, model=model, imgsz=imgsz, epochs=epochs, device=device, args=args,
        cpus=cpus, ram=ram, shm=shm, gpus=gpus, gpu=gpu, gpu_memory=gpu_memory, out=out, force=force,
    )  # fmt: skip
    if json:
        print_json(advice)
    else:
        Screen().recommendation(advice, out)


def doctor(
    words: Words = None,
    model: Model = None,
    imgsz: Imgsz = None,
    epochs: Epochs = None,
    device: Device = None,
    json: Json = False,
) -> None:
    """Find what slows or endangers training here, with a fix for each."""
    from yolotune import estimate
    from yolotune.report.terminal import Screen

    data, args = split_words(words)
    findings = estimate.doctor(data, model=model, imgsz=imgsz, epochs=epochs, device=device, args=args)
    if json:
        print_json({"findings": findings})
        return
    screen = Screen()
    screen.findings(findings)
    if all(finding.severity == "info" for finding in findings):
        screen.line(
            "No problems found." + (" Name a dataset to have it and its disk checked too." if data is None else "")
        )

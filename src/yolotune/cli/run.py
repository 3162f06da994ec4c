"""The commands that act on a sweep's advice: train, verify and stage."""

import os
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from yolotune.cli.common import Json, Model, print_json
from yolotune.domain.errors import WITHOUT, CaptureError, YolotuneError

File = Annotated[Path, Argument(help="A config or a plan.")]
Overrides = Annotated[
    list[str] | None, Argument(metavar="[key=value]...", help="Ultralytics arguments that override it.")
]


def _train_without_graphs(error: CaptureError, words: list[str], env: dict[str, str]) -> None:
    from yolotune.training.lifeline import start_over

    print(f"yolotune: {error.cause} Training goes on in a new process, without graphs.", file=sys.stderr)
    start_over([sys.executable, "-m", "yolotune", "train", *words], env | {WITHOUT: f"{env.get(WITHOUT, '')},graph"})


def train(
    file: File,
    words: Overrides = None,
    stage_dir: Annotated[Path | None, Option(help="Where a plan that stages keeps its copy.")] = None,
) -> None:
    """Run ordinary Ultralytics training with a config or a plan."""
    from yolotune import launch
    from yolotune.domain.trial import REMEDIES
    from yolotune.inputs.arguments import parse_pairs
    from yolotune.measure.causes import diagnose

    args, env = parse_pairs(words or []), dict(os.environ)  # Ultralytics changes the environment
    try:
        launch.train(file, stage_dir=stage_dir, **args)
    except CaptureError as error:
        if "RANK" in env:  # torchrun starts the ranks, and one cannot start over alone
            raise
        kept = [word for word in words or [] if word.partition("=")[0] not in error.again]
        again = [str(file), *kept, *(f"{key}={value}" for key, value in error.again.items())]
        _train_without_graphs(error, [*again, *([f"--stage-dir={stage_dir}"] if stage_dir else [])], env)
    except YolotuneError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        known = diagnose(cause)
        fix = REMEDIES[known[0]] if known else "Set YOLOTUNE_DEBUG=1 and run it again to see the traceback."
        raise YolotuneError(f"Training failed. {cause}", fix) from error


def verify(file: File, words: Overrides = None, json: Json = False) -> None:
    """Train a few batches with a plan and with plain Ultralytics, and compare them."""
    from yolotune import verification
    from yolotune.inputs.arguments import parse_pairs
    from yolotune.report.terminal import Screen, TerminalProgress

    with TerminalProgress("Training a few batches plainly, as a control, and with the plan") as progress:
        outcome = verification.verify(file, progress=progress, **parse_pairs(words or []))
    Screen(stderr=json).verification(outcome)
    if json:
        print_json(outcome)
    if outcome.differs:
        names = ", ".join(check.name for check in outcome.checks if check.status == "differs")
        raise YolotuneError(
            f"The plan does not train as plain Ultralytics does: {names}.",
            "Sweep again with --accelerations none, or train with the config.",
        )


def stage(
    data: Annotated[str, Argument(help="A data.yaml or a dataset folder.")],
    imgsz: Annotated[int, Option(help="The image size that you will train at.")],
    out: Annotated[Path, Option(help="A new folder, or an earlier copy to refresh.")],
    model: Model = None,
    lossless: Annotated[bool, Option("--lossless", help="Store PNG instead of JPEG at quality 95.")] = False,
    json: Json = False,
) -> None:
    """Write a copy of a dataset, resized to what training needs."""

    from yolotune.dataset import stage as staging
    from yolotune.dataset.layout import resolve
    from yolotune.inputs.arguments import build_job
    from yolotune.prepare import job_arguments
    from yolotune.probe import probe_machine
    from yolotune.report.staging import staging_progress, staging_summary
    from yolotune.report.terminal import Screen

    job = build_job(data, job_arguments({}, model=model, imgsz=imgsz))
    machine = probe_machine()
    with staging_progress() as progress:
        staged = staging.stage(resolve(data, job.task), job, out, machine.cpu.usable, lossless, progress)
    screen = Screen(stderr=json)
    for problem in staged.examples:
        screen.line(f"Unreadable: {problem}", "yellow")
    screen.line(staging_summary(staged, out))
    if staged.psnr:
        screen.line(f"JPEG at quality 95 measured {staged.psnr:.1f} dB (PSNR) against a --lossless copy.")
    screen.line(f"Train with {machine.shell.command([f'data={staged.data}'])} imgsz={job.imgsz}")
    if json:
        print_json(staged)

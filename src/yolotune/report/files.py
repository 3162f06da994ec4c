"""The files that a sweep leaves: config, plan, JSON and HTML."""

import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from yolotune import knobs, storage
from yolotune.domain import SCHEMA, VERSION, objects
from yolotune.domain.errors import InputError
from yolotune.domain.job import Context
from yolotune.domain.result import Answer, Measured, Plan, Recommendation, Result
from yolotune.domain.settings import Settings
from yolotune.domain.shell import printable
from yolotune.domain.units import duration
from yolotune.inputs.saved import read_stored
from yolotune.inputs.yaml_file import dump
from yolotune.knobs import knob_args, ultralytics_args
from yolotune.report import words

Source = str | Path | Result | Recommendation
"""A config or a plan, or what a function has returned in its place."""
# How each kind of file that we write begins.
_OURS = (b"# Written by yolotune", b'{\n  "generator": "yolotune"', b"<!doctype html>\n<!-- Written by yolotune")


def check_writable(path: Path, force: bool, suffixes: tuple[str, ...]) -> None:
    if path.suffix.lower() not in suffixes:
        raise InputError(f"The output {path} does not end in {suffixes[0]}.", f"Name it like yolotune{suffixes[0]}.")
    folder = next(parent for parent in path.absolute().parents if os.path.exists(parent))
    if os.path.isdir(path) or not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise InputError(f"Cannot write {path}.", "Give --out a file in a folder that you may write to.")
    if os.path.exists(path) and not force:
        try:
            with path.open("rb") as file:
                ours = file.read(64).replace(b"\r\n", b"\n").startswith(_OURS)
        except OSError:
            ours = False
        if not ours:
            raise InputError(f"{path} exists, and yolotune did not write it.", "Choose another --out, or add --force.")


def _commented(kind: str, comments: list[str], body: str) -> str:
    lines = [f"Written by yolotune {VERSION} ({kind} format {SCHEMA}).", *comments]
    return "".join(f"# {printable(line)}\n" for line in lines) + body


def _evidence(result: Result, answer: Answer) -> list[str]:
    return [
        f"{'Simulated' if result.simulated else 'Measured'} {result.created} on {result.machine.label}:",
        f"{answer.images_per_second:.1f} images/s, limited by the {words.bottleneck(answer)}; {words.gain(answer)}.",
        f"Projected: {duration(answer.epoch_seconds)} an epoch, {duration(answer.job_seconds)} in all.",
        "It passed the stress test." if answer.soaked else "Not stress-tested: the time ran out.",
    ]


def measured(result: Result, answer: Answer) -> Measured:
    job, data, machine = result.job, result.data, result.machine
    outside = [place for place in (*data.train, *data.val, str(job.data)) if not Path(place).is_relative_to(data.root)]
    read = int(knobs.images(result, answer.settings).epoch_bytes)
    return Measured(
        cpu=machine.cpu.name,
        cpus=machine.cpu.usable,
        gpus=tuple(str(gpu.name) for gpu in machine.gpus) if answer.settings.kind == "cuda" else (),
        ultralytics=result.software.ultralytics,
        torch=result.software.torch,
        model=job.model,
        imgsz=job.imgsz,
        data=job.data,
        folders=tuple(dict.fromkeys((data.root, *outside))),
        train_images=data.train_images,
        images_per_second=round(answer.images_per_second or 0, 2),
        wait_share=round(answer.wait_share or 0, 3),
        ram_bytes=answer.footprint.ram_bytes if answer.footprint else None,
        shm_bytes=answer.footprint.shm_bytes if answer.footprint else None,
        job_seconds=round(answer.job_seconds or 0),
        epochs=job.epochs,
        logical_cpus=machine.cpu.logical,
        visible_devices=os.environ.get("CUDA_VISIBLE_DEVICES") if answer.settings.kind == "cuda" else None,
        page_cache_bytes=read if read <= machine.memory.available_bytes else 0,
        trainer=job.trainer,
        unsaved=objects.unsaved(job.args),
        headroom=result.headroom,
        own={key: job.args[key] for key in job.args if key in knobs.ARGUMENTS},
    )


def _saved_args(context: Context, settings: Settings) -> dict[str, Any]:
    args = ultralytics_args(context.job, settings)
    return {key: storage.plain(value) for key, value in args.items() if objects.fits_a_file(value)}


def _config_body(context: Context, settings: Settings) -> str:
    args = _saved_args(context, settings)
    if context.job.device is None and len(context.machine.gpus) == 1:
        del args["device"]  # older releases would read `device: 0` as the host's first GPU, not as Slurm's grant
    return dump(args)


def config_text(result: Result) -> str:
    assert result.config
    comments = ["Run it with `yolo train cfg=THIS_FILE`.", *_evidence(result, result.config)]
    if result.job.trainer:
        comments.insert(1, f"It was measured with the trainer {result.job.trainer}, which only the plan carries.")
    comments.append(f"measured: {json.dumps(storage.plain(measured(result, result.config)))}")
    return _commented("config", comments, _config_body(result, result.config.settings))


def _plan_args(result: Result, args: dict[str, Any]) -> dict[str, Any]:
    """A key under `train` overrides the setting of its name, so only those stay that say more than it."""
    assert result.plan
    settings, implied = result.plan.settings, knob_args(result.plan.settings)
    for name in args.keys() & knobs.ARGUMENTS.keys():
        if knobs.ARGUMENTS[name].read(args[name], settings) != settings.get(name) and settings.get(name) is not None:
            del args[name]
    return {key: value for key, value in args.items() if key not in implied or value != implied[key]}


def plan_of(found: Result | Recommendation) -> Plan:
    """What its file would hold, and also the arguments that no file can."""
    if isinstance(found, Recommendation):
        return Plan(ultralytics_args(found.job, found.settings))
    if not found.plan:
        raise InputError(
            "That sweep found nothing stable, so it has no plan.", "Mend what it reports, and sweep again."
        )
    args = _plan_args(found, ultralytics_args(found.job, found.plan.settings))
    return Plan(args, found.plan.settings, found.job.trainer, measured=measured(found, found.plan))


def stored(source: Source, say: Callable[[str], None]) -> tuple[Plan, Path | str]:
    """The plan, and what to call it."""
    if isinstance(source, Result | Recommendation):
        return plan_of(source), "the plan"
    return read_stored(file := Path(source).expanduser(), say), file


def plan_text(result: Result, stage_dir: str | None = None) -> str:
    assert result.plan
    plan = {
        "schema": SCHEMA,
        "train": _plan_args(result, _saved_args(result, result.plan.settings)),
        "settings": result.plan.settings,
        "trainer": result.job.trainer,
        "stage_dir": stage_dir,
        "measured": measured(result, result.plan),
    }
    comments = ["Run it with `yolotune train THIS_FILE`.", *_evidence(result, result.plan)]
    return _commented("plan", comments, dump({key: storage.plain(value) for key, value in plan.items() if value}))


def write_recommendation(path: Path, advice: Recommendation) -> None:
    comments = [
        "An estimate, not a measurement: `yolotune sweep` measures.",
        *(f"{k}: {v}" for k, v in advice.reasons.items()),
    ]
    storage.write_atomically(path, _commented("config", comments, _config_body(advice, advice.settings)))


@dataclass(frozen=True)
class Outputs:
    config: Path
    plan: Path
    json: Path
    html: Path

    @classmethod
    def beside(cls, config: Path) -> "Outputs":
        return cls(config, *(config.parent / (config.stem + end) for end in (".plan.yaml", ".json", ".html")))

    @property
    def paths(self) -> tuple[Path, ...]:
        return self.config, self.plan, self.json, self.html

    def check(self, force: bool) -> None:
        for path, suffixes in zip(self.paths, ((".yaml", ".yml"), (".yaml",), (".json",), (".html",)), strict=True):
            check_writable(path, force, suffixes)

    def write(self, result: Result, stage_dir: str | None = None) -> None:
        """A sweep that found nothing leaves only its evidence, and never over that of one that found something."""
        from yolotune.report.page import render

        if result.config and result.plan:
            storage.write_atomically(self.config, config_text(result))
            storage.write_atomically(self.plan, plan_text(result, stage_dir))
        elif self.config.exists():
            return
        storage.write_atomically(self.json, storage.to_json(result))
        storage.write_atomically(self.html, render(result, self.config))

"""The files that a sweep leaves: config, plan, JSON and HTML."""

import json
from dataclasses import dataclass
from pathlib import Path

from yolotune.domain import SCHEMA, records
from yolotune.domain.result import Answer, Result
from yolotune.domain.units import duration
from yolotune.inputs.yaml_file import dump
from yolotune.report import words
from yolotune.store import writing
from yolotune.store.plans import _commented, _config_body, _plan_args, _saved_args, measured
from yolotune.store.writing import check_writable


def _evidence(result: Result, answer: Answer) -> list[str]:
    return [
        f"{'Simulated' if result.simulated else 'Measured'} {result.created} on {result.machine.label}:",
        f"{answer.images_per_second:.1f} images/s, limited by the {words.bottleneck(answer)}; {words.gain(answer)}.",
        f"Projected: {duration(answer.epoch_seconds)} an epoch, {duration(answer.job_seconds)} in all.",
        "It passed the stress test." if answer.soaked else "Not stress-tested: the time ran out.",
    ]


def config_text(result: Result) -> str:
    assert result.config
    comments = ["Run it with `yolo train cfg=THIS_FILE`.", *_evidence(result, result.config)]
    if result.job.trainer:
        comments.insert(1, f"It was measured with the trainer {result.job.trainer}, which only the plan carries.")
    comments.append(f"measured: {json.dumps(records.plain(measured(result, result.config)))}")
    return _commented("config", comments, _config_body(result, result.config.settings))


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
    return _commented("plan", comments, dump({key: records.plain(value) for key, value in plan.items() if value}))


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
            writing.write_atomically(self.config, config_text(result))
            writing.write_atomically(self.plan, plan_text(result, stage_dir))
        elif self.config.exists():
            return
        writing.write_atomically(self.json, records.to_json(result))
        writing.write_atomically(self.html, render(result, self.config))

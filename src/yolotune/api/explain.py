"""Explains what limits a run's speed: `yolotune explain`, and the same from Python."""

import platform
from dataclasses import replace
from pathlib import Path

from yolotune.advice import doctor, explain_past_run, explain_project, explain_running
from yolotune.api.start.prepare import prepare
from yolotune.domain.errors import InputError, YolotuneError
from yolotune.domain.explanation import Explanation, PastRun
from yolotune.domain.shell import Shell
from yolotune.domain.units import parse_duration
from yolotune.inputs.arguments import build_job
from yolotune.probe import probe_machine
from yolotune.probe.past_run import find_run, find_runs, read_run
from yolotune.probe.running import observe

_MIN_WATCH_SECONDS = 1


def _with_the_doctors_findings(explanation: Explanation, arguments: Path) -> Explanation:
    try:
        context = prepare(build_job(None, {"cfg": str(arguments)}), probe_machine(), seconds=0.5)[0]
    except YolotuneError as error:
        return replace(explanation, evidence=(*explanation.evidence, f"The job was not checked here: {error.cause}"))
    here = [replace(each, message=f"On this machine: {each.message}") for each in doctor.examine(context)]
    return replace(explanation, findings=(*explanation.findings, *here))


def _explain_folder(run: PastRun) -> Explanation:
    shell, arguments = Shell(platform.system()), Path(run.folder, "args.yaml")
    explanation = explain_past_run.explained(run, shell)
    if run.standalone or not run.asked:
        data = str(run.asked.get("data") or "DATA")
        return replace(explanation, command=shell.command(["yolotune", "sweep", data]))
    words = ["yolotune", "sweep", f"cfg={arguments}"]
    if run.asked.get("resume"):
        resumed = "It was resumed, so its args.yaml names its own checkpoint. For MODEL, give the one it started from."
        words, explanation = (
            [*words, "--model", "MODEL"],
            replace(explanation, evidence=(*explanation.evidence, resumed)),
        )
    explanation = replace(explanation, command=shell.command(words))
    return explanation if run.settings else _with_the_doctors_findings(explanation, arguments)


def _explain_project(project: Path) -> Explanation:
    runs, unreadable = {}, []
    for folder in find_runs(project):
        try:
            runs[str(folder.relative_to(project))] = read_run(folder)
        except InputError as error:
            unreadable.append(f"Left out: {error.cause}")
    return explain_project.compared(runs, tuple(unreadable), Shell(platform.system()))


def explain(run: str | Path | None = None, *, pid: int | None = None, seconds: str | float = 10) -> Explanation:
    """Explain a run from its folder, compare a project's runs, or watch a running one. Nothing is changed."""
    if run is not None and pid is None:
        folder = find_run(path := Path(run).expanduser())
        return _explain_folder(read_run(folder)) if folder else _explain_project(path)
    if pid is None or run is not None:
        raise InputError("Name one run.", "Give its folder, such as runs/detect/train, or else --pid PID.")
    return explain_running.explained(observe(pid, max(_MIN_WATCH_SECONDS, parse_duration(str(seconds), "--seconds"))))

"""Compares the runs of a project: their times, their limits, and what differed between them."""

from collections.abc import Mapping

from yolotune.advice.explain_past_run import applied_settings, explained
from yolotune.domain.explanation import Explanation, PastRun, RunSummary
from yolotune.domain.shell import Shell

_NAME_THE_RUN = {"name", "project", "save_dir", "exist_ok", "cfg", "resume"}


def _values(run: PastRun) -> dict[str, str]:
    """Return a run's arguments, with the settings that really applied in place of those that it asked for."""
    asked = {str(key): str(value) for key, value in run.asked.items() if key not in _NAME_THE_RUN}
    on_a_cpu = {"amp": "off"} if asked.get("device") in {"cpu", "mps"} else {}  # where Ultralytics ignores `amp`
    values = asked | on_a_cpu | applied_settings(run, remarks=False)
    if values.get("device") in {"", "None"}:
        values["device"] = "auto"
        if not run.used:  # on a CPU it had none, and only its checkpoint would tell
            values.pop("workers", None)
    return values


def compared(runs: Mapping[str, PastRun], unreadable: tuple[str, ...], shell: Shell) -> Explanation:
    values = {name: _values(run) for name, run in runs.items()}
    keys = dict.fromkeys(key for each in values.values() for key in each)
    shown = {key for run in runs.values() for key in applied_settings(run)}
    # A value that is unknown, or that only some releases have, is no difference. A plan's own settings are one.
    lacking = {key: set() if key == "also" else {None} for key in keys}
    varying = [key for key in keys if len({each.get(key) for each in values.values()} - lacking[key]) > 1]
    summaries = []
    for name, run in runs.items():
        own, seconds = explained(run, shell), sum(epoch.seconds for epoch in run.epochs) or None
        differs = {key: values[name][key] for key in varying if key in values[name]}
        summaries.append(RunSummary(name, len(run.epochs), own.epoch_seconds, seconds, own.limit, differs))
    common = {key: value for each in values.values() for key, value in each.items() if key in shown - set(varying)}
    return Explanation(None, unreadable, settings=common, runs=tuple(summaries))

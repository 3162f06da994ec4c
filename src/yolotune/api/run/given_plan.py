"""Reads the settings that a config or plan fixes for a script. The job itself still comes from the script."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from yolotune.domain.result import Measured, Plan
from yolotune.domain.settings import Settings
from yolotune.inputs.resolve import with_arguments
from yolotune.inputs.yaml_file import read_mapping
from yolotune.knobs import ACCELERATIONS, ARGUMENTS
from yolotune.store.plans import read_stored


def _read(file: Path, say: Callable[[str], None]) -> tuple[Plan, set[str]]:
    """Return the file's plan and the names of the settings that it states explicitly."""
    if not (written := read_mapping(file, may_be_empty=True)):
        return Plan({}), set()
    plan = read_stored(file, say)
    named = set(written.get("settings") or ())
    if plan.settings:  # an entry in the list of accelerations may stand for a knob's value
        named |= {each.setting[0] for each in ACCELERATIONS.values() if each.setting and each.is_on(plan.settings)}
    return plan, named


def settings_from_plan(
    source: Path | Plan, baseline: Settings, say: Callable[[str], None]
) -> tuple[str | None, dict[str, Any], Measured]:
    """Return the plan's kind of device (or None), its values that differ from the baseline, and its measurements.

    The values never include the device, or the number of GPUs: the script chooses those.
    """
    plan, named = (source, set(Settings().as_dict())) if isinstance(source, Plan) else _read(source, say)
    values = {name: plan.settings.get(name) for name in named} if plan.settings else {}
    arguments = {key: value for key, value in plan.train.items() if key in ARGUMENTS}
    if not plan.settings and baseline.kind != "cuda":  # plain Ultralytics ignores workers on these devices
        arguments.pop("workers", None)
    settings = with_arguments(baseline.but(**values), arguments)
    kind = settings.kind if "device" in {*values, *arguments} else None
    fixed = ("device", "ranks") if baseline.kind == "cuda" else ("device",)
    return kind, {k: v for k, v in settings.differences(baseline).items() if k not in fixed}, plan.measured

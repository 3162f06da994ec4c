"""The one place where a plan, a `cfg=` file and overrides become what runs. Later ones win, in that order."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from yolotune.domain.errors import InputError
from yolotune.domain.machine import Machine
from yolotune.domain.placement import choose_device, gpu_indices
from yolotune.domain.result import Plan
from yolotune.domain.settings import Settings, knob_args
from yolotune.inputs import models
from yolotune.inputs.arguments import parse_device
from yolotune.inputs.cfg import read_cfg
from yolotune.inputs.checks import check_args
from yolotune.inputs.paths import canonical

# The Ultralytics arguments that are also a plan's settings.
SETTING_KEYS = ("device", "workers", "batch", "cache", "amp", "compile", "deterministic", "channels_last")


@dataclass(frozen=True)
class Resolved:
    plan: Plan
    """Its `train` holds all that Ultralytics is given, and agrees with its `settings`."""
    given: dict[str, Any]
    """The `cfg=` file's arguments and the overrides."""
    overridden: dict[str, tuple[Any, Any]]
    """The plan's value and the one that runs."""
    remarks: tuple[str, ...] = ()

    def lines(self, source: object) -> list[str]:
        changes = ", ".join(f"{key}={new} (was {old})" for key, (old, new) in self.overridden.items())
        return [*self.remarks, *[f"Overridden in {source}: {changes}."] * bool(changes)]


def _setting(key: str, value: Any, settings: Settings) -> Any:
    word = str(value).lower()
    if value is None and key != "cache":
        return getattr(settings, key)
    if key == "device":
        return parse_device(value) or settings.device
    if key == "amp" and word in {"true", "fp16"}:  # off CUDA, the only mixed precision is the plan's own
        return "fp16" if settings.kind == "cuda" else settings.amp
    if key == "amp":
        return "bf16" if word == "bf16" else "off"
    if key == "cache":
        return {"true": "ram", "ram": "ram", "disk": "disk"}.get(word, "none")
    if key == "batch":
        return int(value) if value >= 1 else -1
    return value if key == "workers" else bool(value)


def _followed(settings: Settings, args: dict[str, Any]) -> Settings:
    """The settings after these arguments, with those that depend on them brought along."""
    moved = settings
    for key in (key for key in SETTING_KEYS if key in args):
        moved = moved.but(**{key: _setting(key, args[key], moved)})
    if moved.batch != settings.batch:
        moved = moved.but(val_batch=None)
    if moved.device == settings.devices:
        moved = moved.but(device=settings.device)
    elif moved.kind == "cuda" and moved.device != settings.device:
        moved = moved.but(ranks=len(moved.device.split(",")))
    if args.get("rect") and moved.kind == "cpu" and moved.ranks > 1:  # Ultralytics has no rect for several ranks
        moved = moved.but(ranks=1, threads=moved.threads and moved.threads * moved.ranks, pin=False)
    return moved


def _with_settings(args: dict[str, Any], settings: Settings) -> dict[str, Any]:
    """A setting cannot hold a `compile` mode or AutoBatch's share, so those stay as they were written."""
    literal = {"compile", "deterministic", *["batch"] * (settings.batch < 1)}
    kept = {key: value for key, value in args.items() if key not in SETTING_KEYS or key in literal}
    return kept | knob_args(settings) | kept


def _keys_alone(args: dict[str, Any], settings: Settings, device: str) -> dict[str, Any]:
    """What is left of a plan on another kind of device."""
    implied = knob_args(settings) | {"amp": bool(knob_args(settings)["amp"])}
    return implied | args | {"device": device}


def resolve(plan: Plan, overrides: Mapping[str, Any]) -> Resolved:
    remarks: list[str] = []
    typed = dict(overrides)
    from_file = read_cfg(Path(str(cfg)).expanduser(), remarks.append) if (cfg := typed.pop("cfg", None)) else {}
    given = {key: value for key, value in (from_file | check_args(typed)).items() if key != "mode"}
    given = {key: value for key, value in given.items() if value is not None or key not in {"model", "data"}}
    args, settings = plan.train | given, plan.settings
    overridden = {
        key: (plan.train[key], value)
        for key, value in given.items()
        if key in plan.train
        and not (settings and key in SETTING_KEYS)
        and (parse_device(value) != parse_device(plan.train[key]) if key == "device" else True)
        and canonical(key, value) != canonical(key, plan.train[key])
    }
    if "model" in overridden and "task" not in given and (task := models.guess_task(canonical("model", args["model"]))):
        args["task"] = task
    settings = settings and _followed(settings, args)
    if plan.settings and settings and settings.kind != plan.settings.kind:
        remarks.append(_elsewhere(plan.settings, settings.device))
        overridden["device"] = plan.settings.devices, settings.device
        args, settings = _keys_alone(args, plan.settings, settings.device), None
    elif plan.settings and settings:
        changed = settings.differences(plan.settings)
        overridden |= {key: (getattr(plan.settings, key), value) for key, value in changed.items()}
        args = _with_settings(args, settings)
    return Resolved(replace(plan, train=args, settings=settings), given, overridden, tuple(remarks))


def _elsewhere(settings: Settings, device: str) -> str:
    return f"The plan is for the device {settings.device}, so on {device} only its Ultralytics keys apply."


def on_machine(resolved: Resolved, machine: Machine, environ: Mapping[str, str]) -> Resolved:
    """Name the devices that will be used here, under torchrun too."""
    plan, remarks = resolved.plan, resolved.remarks
    args, settings = dict(plan.train), plan.settings
    if device := parse_device(args.get("device")):
        # Where NVML sees no GPU, torch may still (ROCm, Jetson), so Ultralytics is left to judge.
        unseen = gpu_indices(device) and not machine.gpus and plan.measured.cpu in {None, machine.cpu.name}
        args["device"] = device = device if unseen else choose_device(machine, device)
        if settings and settings.but(device=device).kind != settings.kind:
            remarks += (_elsewhere(settings, device),)
            args, settings = args | {"amp": bool(args["amp"])}, None
        elif settings:
            settings = settings.but(device=device)
    ranks = int(environ.get("WORLD_SIZE", "1")) if "LOCAL_RANK" in environ else settings.ranks if settings else 1
    batch = args.get("batch", Settings.batch)
    if ranks > 1 and (batch < 1 or batch % ranks):
        raise InputError(f"batch={batch} does not divide among {ranks} ranks.", f"Give a multiple of {ranks}.")
    if ranks > 1 and args.get("rect"):
        remarks += (f"rect=True is turned off, as Ultralytics does with {ranks} ranks.",)
    named = gpu_indices(args.get("device") or ("0" if machine.gpus else "cpu"))
    if named and (local := int(environ.get("LOCAL_WORLD_SIZE", "0"))) > len(named):
        args["device"] = ",".join(map(str, range(local)))
    return replace(resolved, plan=replace(plan, train=args, settings=settings), remarks=remarks)

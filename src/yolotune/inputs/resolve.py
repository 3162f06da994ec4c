"""Merges a plan, a `cfg=` file and overrides into what runs. Where they conflict, the later one in that list wins."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from yolotune.domain.errors import InputError
from yolotune.domain.job import DEFAULTS, Context, Job
from yolotune.domain.machine import Machine
from yolotune.domain.options import Level, admits
from yolotune.domain.placement import choose_device, gpu_indices, is_untunable, parse_device
from yolotune.domain.result import Plan
from yolotune.domain.settings import Settings
from yolotune.inputs import models
from yolotune.inputs.cfg import read_cfg
from yolotune.inputs.checks import check_args
from yolotune.inputs.paths import canonical
from yolotune.knobs import ARGUMENTS, BY_NAME, KNOBS, knob_args, within


@dataclass(frozen=True)
class Resolved:
    plan: Plan
    """The plan that runs. Its `train` holds every argument for Ultralytics, and agrees with its `settings`."""
    given: dict[str, Any]
    """The `cfg=` file's arguments and the overrides."""
    overridden: dict[str, tuple[Any, Any]]
    """For each overridden key, the plan's value and the value that runs."""
    remarks: tuple[str, ...] = ()

    def lines(self, source: object) -> list[str]:
        changes = ", ".join(f"{key}={new} (was {old})" for key, (old, new) in self.overridden.items())
        return [*self.remarks, *[f"Overridden in {source}: {changes}."] * bool(changes)]


def with_arguments(settings: Settings, args: dict[str, Any]) -> Settings:
    """Return the settings with these Ultralytics arguments applied."""
    moved = settings
    for key in sorted(args.keys() & ARGUMENTS.keys(), key=lambda key: key != "device"):
        if args[key] is not None or key == "cache":
            moved = moved.but(**{key: ARGUMENTS[key].read(args[key], moved)})
    if moved.device == settings.devices:
        moved = moved.but(device=settings.device)
    elif moved.kind == "cuda" and moved.device != settings.device:
        moved = moved.but(ranks=len(moved.device.split(",")))
    return moved


def _with_settings(args: dict[str, Any], settings: Settings) -> dict[str, Any]:
    """Return the arguments with the settings written into them.

    A setting cannot hold a compile mode or AutoBatch's memory fraction, so those arguments stay as they were written.
    """
    literal = {key for key, argument in ARGUMENTS.items() if not argument.always} | {*["batch"] * (settings.batch < 1)}
    kept = {key: value for key, value in args.items() if key not in ARGUMENTS or key in literal}
    return kept | knob_args(settings, Job("", args={key: args[key] for key in args.keys() & {"amp"}})) | kept


def _args_for_other_device(args: dict[str, Any], settings: Settings, device: str) -> dict[str, Any]:
    """Return the plan as Ultralytics arguments only, which is all that applies on another kind of device."""
    implied = knob_args(settings) | {"amp": bool(knob_args(settings)["amp"])}
    return implied | args | {"device": device}


def resolve(plan: Plan, overrides: Mapping[str, Any]) -> Resolved:
    remarks: list[str] = []
    typed, own = dict(overrides), dict(plan.train)
    if beneath := own.pop("cfg", None):  # a file that the plan itself names only fills its gaps, as in Ultralytics
        filling = read_cfg(Path(str(beneath)).expanduser(), remarks.append)
        own = {key: value for key, value in filling.items() if not (plan.settings and key in ARGUMENTS)} | own
    plan = replace(plan, train=own)
    from_file = read_cfg(Path(str(cfg)).expanduser(), remarks.append) if (cfg := typed.pop("cfg", None)) else {}
    given = {key: value for key, value in (from_file | check_args(typed)).items() if key != "mode"}
    given = {key: value for key, value in given.items() if value is not None or key not in {"model", "data"}}
    args, settings = plan.train | given, plan.settings
    overridden = {
        key: (plan.train[key], value)
        for key, value in given.items()
        if key in plan.train
        and not (settings and key in ARGUMENTS)
        and (parse_device(value) != parse_device(plan.train[key]) if key == "device" else True)
        and canonical(key, value) != canonical(key, plan.train[key])
    }
    if "model" in overridden and "task" not in given and (task := models.guess_task(canonical("model", args["model"]))):
        args["task"] = task
    settings = settings and with_arguments(settings, args)
    if plan.settings and settings and settings.kind != plan.settings.kind:
        remarks.append(_other_device_remark(plan.settings, settings.device))
        overridden["device"] = plan.settings.devices, settings.device
        args, settings = _args_for_other_device(args, plan.settings, settings.device), None
    elif plan.settings and settings:
        changed = settings.differences(plan.settings)
        overridden |= {key: (plan.settings.get(key), value) for key, value in changed.items()}
        args = _with_settings(args, settings)
    return Resolved(replace(plan, train=args, settings=settings), given, overridden, tuple(remarks))


def _own_args(stored: Plan, resolved: Resolved) -> dict[str, Any]:
    """Return the user's values of the arguments that are knobs.

    A sweep's config holds the tuned values, and records the user's in `measured.own`.
    """
    noted = stored.measured.own
    written = {} if noted is not None and not stored.settings else stored.train
    return {key: value for key, value in ((noted or {}) | written | resolved.given).items() if key in ARGUMENTS}


def baseline_of(stored: Plan, resolved: Resolved) -> Settings | None:
    """Return what plain Ultralytics would run on the same devices, or None if the plan has no settings."""
    if not (settings := resolved.plan.settings):
        return None
    on_cuda, own = settings.kind == "cuda", _own_args(stored, resolved)
    start = Settings(device=settings.device, ranks=len(settings.device.split(",")))
    args = {key: DEFAULTS[key] for key in DEFAULTS.keys() & ARGUMENTS.keys()} | own | {"device": None}
    baseline = with_arguments(start, args)
    return baseline if on_cuda else baseline.but(workers=0, **{k.name: k.default for k in KNOBS if k.per_device})


def limited(stored: Plan, resolved: Resolved, allowed: Level) -> Resolved:
    """Return the resolved plan without the changes that the `--allow` level forbids."""
    plan, own = resolved.plan, _own_args(stored, resolved)
    if plan.settings and (baseline := baseline_of(stored, resolved)):
        settings = within(allowed, plan.settings, baseline)
        dropped = plan.settings.differences(settings)
        if "accelerations" in dropped:
            dropped["accelerations"] = ",".join(
                n for n in plan.settings.accelerations if n not in settings.accelerations
            )
        plan = replace(plan, settings=settings, train=_with_settings(plan.train | own, settings)) if dropped else plan
    else:
        tuned = {key for key in ARGUMENTS if key != "device" and not admits(allowed, BY_NAME[key].level)}
        dropped = {k: v for k, v in plan.train.items() if k in tuned and v != own.get(k, DEFAULTS.get(k))}
        kept = {key: value for key, value in plan.train.items() if key not in dropped}
        plan = replace(plan, train=kept | {key: own[key] for key in dropped.keys() & own.keys()})
    if not dropped:
        return resolved
    remark = f"Not applied, as --allow is {allowed}: {', '.join(f'{key}={value}' for key, value in dropped.items())}."
    plan = replace(plan, measured=replace(plan.measured, images_per_second=None))
    return replace(resolved, plan=plan, remarks=(*resolved.remarks, remark))


def _other_device_remark(settings: Settings, device: str) -> str:
    return f"The plan is for the device {settings.device}, so on {device} only its Ultralytics keys apply."


def _with_dependents(settings: Settings, moved: str, machine: Machine) -> Settings:
    context = Context(machine, Job(""))
    return settings.but(**{knob.name: knob.follows(context, settings, moved) for knob in KNOBS if knob.follows})


def on_machine(resolved: Resolved, machine: Machine, environ: Mapping[str, str]) -> Resolved:
    """Choose the devices to use on this machine, also under torchrun, and update the settings that depend on others."""
    plan, remarks = resolved.plan, resolved.remarks
    args, settings = dict(plan.train), plan.settings
    if device := parse_device(args.get("device")):
        # Where NVML sees no GPU, torch may still (ROCm, Jetson), so let Ultralytics check the device.
        unseen = gpu_indices(device) and not machine.gpus and plan.measured.cpu in {None, machine.cpu.name}
        args["device"] = device = device if unseen or is_untunable(device) else choose_device(machine, device)
        if settings and settings.but(device=device).kind != settings.kind:
            remarks += (_other_device_remark(settings, device),)
            args, settings = args | {"amp": bool(args["amp"])}, None
        elif settings:
            settings = settings.but(device=device)
    overridden = dict(resolved.overridden)
    if settings and "batch" in overridden:
        settings = _with_dependents(settings, "batch", machine)
    if settings and args.get("rect") and settings.kind == "cpu" and settings.ranks > 1:  # ranks would disable rect
        overridden["ranks"], settings = (settings.ranks, 1), _with_dependents(settings.but(ranks=1), "ranks", machine)
    ranks = int(environ.get("WORLD_SIZE", "1")) if "LOCAL_RANK" in environ else settings.ranks if settings else 1
    batch = args.get("batch", Settings.batch)
    if ranks > 1 and (batch < 1 or batch % ranks):
        raise InputError(f"batch={batch} does not divide among {ranks} ranks.", f"Give a multiple of {ranks}.")
    if ranks > 1 and args.get("rect"):
        remarks += (f"rect=True is turned off, as Ultralytics does with {ranks} ranks.",)
    named = gpu_indices(args.get("device") or ("0" if machine.gpus else "cpu"))
    if named and (local := int(environ.get("LOCAL_WORLD_SIZE", "0"))) > len(named):
        args["device"] = ",".join(map(str, range(local)))
    return replace(resolved, plan=replace(plan, train=args, settings=settings), overridden=overridden, remarks=remarks)

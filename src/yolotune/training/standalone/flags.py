"""Learns a script's flags, and the job that they describe, from its own parser."""

import argparse
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

from yolotune.domain.errors import InputError
from yolotune.domain.job import Job, trained_size
from yolotune.domain.placement import parse_device

# The names under which the scripts' parsers store each setting.
_STORED_AS = {
    "data": ("data",),
    "workers": ("workers", "num_workers"),
    "batch": ("batch_size", "batch"),
    "cache": ("cache", "cache_images"),
    "device": ("device",),
    "imgsz": ("imgsz", "img_size"),
    "epochs": ("epochs",),
}
_WRITTEN_BY_US = ("data", "workers", "batch", "cache", "device")
_NOT_NEEDED_IN_A_TRIAL = ("noplots", "noautoanchor")  # they cost seconds, and only at the start
Parse = Callable[[Sequence[str]], argparse.Namespace]


class Flags:
    def __init__(self, parser: argparse.ArgumentParser, parse: Parse, path: str) -> None:
        self._parser, self._parse, self._path = parser, parse, path
        self._by_name = {action.dest: action for action in parser._actions if action.option_strings}
        found = {setting: [*filter(None, map(self._by_name.get, names))] for setting, names in _STORED_AS.items()}
        self._actions = {setting: actions[0] for setting, actions in found.items() if actions}

    @property
    def are_for_training(self) -> bool:
        """A script may parse other flags first, and so may a library."""
        return "batch" in self._actions

    def _values(self, words: Sequence[str]) -> dict[str, Any]:
        def refuse(message: str) -> NoReturn:
            raise InputError(f"{self._path} rejects its flags: {message}", "Its --help lists them.")

        vars(self._parser)["error"] = refuse
        return vars(self._parse(words))

    def _action_of(self, word: str) -> argparse.Action | None:
        """Return the flag that the word names. argparse accepts any beginning that is unique."""
        name, known = word.partition("=")[0], self._parser._option_string_actions
        fitting = {action for flag, action in known.items() if flag.startswith(name) and name.startswith("--")}
        return known.get(name) or (fitting.pop() if len(fitting) == 1 else None)

    def _without_ours(self, words: Sequence[str]) -> tuple[str, ...]:
        ours, kept, dropping = [self._actions.get(setting) for setting in _WRITTEN_BY_US], [], False
        for word in words:
            if action := self._action_of(word):
                dropping = action in ours
            kept += [word] * (not dropping)
        return tuple(kept)

    def for_a_trial(self, folder: Path) -> list[str]:
        """Return the flags that keep a trial short, and its files in `folder`. They go last, and so override."""
        words = [self._by_name[name].option_strings[0] for name in _NOT_NEEDED_IN_A_TRIAL if name in self._by_name]
        project = self._by_name.get("project")
        return words + ([project.option_strings[0], str(folder)] if project else [])

    def _check(self, values: dict[str, Any]) -> None:
        if "data" not in self._actions or not values.keys() & {"cfg", "weights"}:
            raise InputError(
                f"{self._path} takes no --data and --cfg, so it is not a script that yolotune can time.",
                "It times the detection and segmentation scripts of YOLOv5, YOLOv7, YOLOv9 and their forks.",
            )
        for name in ("resume", "evolve"):
            if values.get(name):
                raise InputError(f"A run with --{name} cannot be timed.", f"Sweep without --{name}, and add it later.")
        if (weights := str(values.get("weights") or "")).endswith(".pt") and not os.path.isfile(weights):
            raise InputError(
                f"The weights {weights} are not at {os.path.abspath(weights)}, and a sweep downloads nothing.",
                "Put them there, or train from scratch with --weights '' and --cfg.",
            )

    def job(self, given: Job) -> Job:
        """Return the job that the script would train with the user's flags."""
        assert given.script
        data = [self._actions["data"].option_strings[0], str(given.data)] if "data" in self._actions else []
        self._check(stored := self._values([*given.script.flags, *data]))
        values = {setting: stored[action.dest] for setting, action in self._actions.items()}
        cache = self._actions.get("cache")
        visible = tuple(filter(None, os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")))
        script = replace(
            given.script,
            flags=self._without_ours(given.script.flags),
            spelling={setting: action.option_strings[0] for setting, action in self._actions.items()},
            cache_is_a_switch=bool(cache and cache.nargs == 0),
            takes_ranks=bool(re.search(rb"""["']LOCAL_RANK["']""", Path(self._path).read_bytes())),
            gpu_names=visible,
            names_its_device=bool(values.get("device")),
        )
        side = values.get("imgsz", given.imgsz)
        args = {"batch": values["batch"], "workers": values.get("workers", 0), "cache": values.get("cache") or False}
        args |= {"val": not (stored.get("noval") or stored.get("notest")), "rect": bool(stored.get("rect"))}
        return Job(
            model=str(stored.get("weights") or stored.get("cfg") or self._path),
            data=given.data,
            task="segment" if "mask_ratio" in stored else "detect",
            imgsz=trained_size(side[0] if isinstance(side, list) else side),
            epochs=values.get("epochs", given.epochs),
            device=_among(visible, str(values.get("device") or "")),
            args=args | {"close_mosaic": 0, "mosaic": float(not args["rect"])},
            script=script,
        )


def _among(visible: Sequence[str], device: str) -> str | None:
    """Translate the script's device, which names the host's GPUs, to indices among those that we can see."""
    named = device.replace("cuda:", "").replace(" ", "").split(",")
    if not visible or device.lower() in {"", "cpu", "mps"}:
        return parse_device(device)
    if not set(named) <= set(visible):
        raise InputError(
            f"The script's device {device} is not among CUDA_VISIBLE_DEVICES={','.join(visible)}.",
            "It overwrites that variable, so name one of its entries.",
        )
    return ",".join(str(visible.index(each)) for each in named)

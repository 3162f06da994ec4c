"""Applies settings to a process and its trainer, and reads them back. Used by trials, real runs and `verify`."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from yolotune import knobs
from yolotune.domain.settings import Settings
from yolotune.knobs.declaration import Acceleration
from yolotune.training.accelerations.guard import Guard
from yolotune.training.accelerations.state import workspace
from yolotune.training.appliers import Applier
from yolotune.training.appliers.ranks import RankHook
from yolotune.training.appliers.spawn import Loaders
from yolotune.training.compat import environment
from yolotune.training.ranks import Group, membership
from yolotune.training.trainer import Hook, hooked, load_class


class Applied:
    """Settings as applied to one process and trainer. With `stock`, or no settings, no knob's code is applied."""

    def __init__(
        self,
        settings: Settings | None,
        group: Group | None = None,
        cores: Sequence[int] = (),
        stock: bool = False,
        check: bool = False,
        say: Callable[[str], None] = print,
        own_code: bool = False,
        also: Sequence[Acceleration] = (),
        baseline: Settings | None = None,
    ) -> None:
        self._group, self._cores, self._baseline = group, cores, baseline
        self._loaders = Loaders(self._loader_options, own_code, say)
        declared = knobs.accelerations(settings) if settings and not stock else []
        self.guard = Guard([*declared, *(each for each in also if each not in declared)], check, say)
        self._undo = contextlib.ExitStack()
        self._outer: tuple[Hook, ...] = ()
        self._hooks: list[Hook] = []
        self._choose(settings, stock)

    def _choose(self, settings: Settings | None, stock: bool) -> None:
        self._settings = settings or Settings()
        self._appliers: dict[str, Applier] = {
            knob.name: load_class(knob.code)(self._settings, self._cores, self.guard) for knob in knobs.KNOBS
        }
        in_play = [self._appliers[name] for name in self._in_play() if settings and not stock]
        self._active = [each for each in in_play if not self._baseline or each.is_needed(self._baseline)]

    def _loader_options(self, mode: str) -> dict[str, Any]:
        return {name: value for applier in self._active for name, value in applier.loader_options(mode).items()}

    def _in_play(self) -> list[str]:
        changed = self._settings.differences(Settings())
        return [name for name, applier in self._appliers.items() if name in changed or applier.always]

    def _apply_in_order(self) -> None:
        """Put the hooks in the order in which they wrap the trainer, the outermost first."""
        once_a_step = any(each.bypasses_autograd for each in knobs.accelerations(self._settings))
        ranks = [RankHook(self._group, once_a_step)] if self._group else []
        self._hooks[:] = [
            *self._outer,  # the caller's hooks come first, so that a timer sees all that a step costs
            *ranks,  # ranks exchange gradients before an optimizer step that the guard may retry
            self._loaders,  # the loaders' options, and how their workers start
            *self._active,  # the knobs, in the order of the fields of `Settings`
            self.guard,  # the accelerations, in the order of `knobs/accelerations.py`
        ]

    @contextlib.contextmanager
    def process(self) -> Iterator[None]:
        """Apply the process-wide settings, and undo them on exit: the process may be a user's notebook."""
        with contextlib.ExitStack() as undo:
            environment.make_room_for_sockets()
            undo.callback(torch.set_num_threads, torch.get_num_threads())
            undo.enter_context(membership(self._group))
            undo.enter_context(self._undo)
            undo.callback(self.guard.close)
            for applier in self._active:
                applier.change_process(self._undo)
            yield

    def trainer(self, base: Any, *outer: Hook, on_fault: Callable[[str], None] | None = None) -> Any:
        """Return a subclass of `base` with all hooks. With `on_fault`, training survives a dispensable hook's error."""
        self._outer = outer
        self._apply_in_order()
        return hooked(base, self._hooks, on_fault)

    def change(self, trainer: Any, settings: Settings, stock: bool) -> None:
        """Switch, between two epochs, to settings that need no new model. Loaders built from now on follow them."""
        if settings != self._settings:
            if settings.batch != self._settings.batch:  # or the old batch's graphs would count towards the new peak
                workspace.of(trainer).forget_recordings()
            self._undo.close()
            self._choose(settings, stock)
            self._apply_in_order()
            for applier in self._active:
                applier.change_process(self._undo)
                applier.created(trainer)

    def in_effect(self, trainer: Any) -> Settings:
        """Read the settings back from the running process. Ultralytics may silently change what was asked for."""
        return self._settings.but(**{name: self._appliers[name].read_back(trainer) for name in self._in_play()})

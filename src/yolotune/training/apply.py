"""Applies settings to a process and its trainer, and reads them back. Bursts, real runs and `verify` all come here."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from yolotune import knobs
from yolotune.domain.settings import Settings
from yolotune.training.accelerations.guard import Guard
from yolotune.training.appliers import Applier
from yolotune.training.compat import environment
from yolotune.training.ranks import Group, RankHook, membership
from yolotune.training.trainer import Hook, hooked, load_class


def unsupported_knobs() -> tuple[str, ...]:
    """Those whose code leans on something that this release lacks."""
    return tuple(knob.name for knob in knobs.KNOBS if not environment.has_all(load_class(knob.code).needs))


class Applied:
    """With `stock`, or without settings, nothing of ours is applied: Ultralytics' own arguments do it all."""

    def __init__(
        self,
        settings: Settings | None,
        group: Group | None = None,
        cores: Sequence[int] = (),
        stock: bool = False,
        check: bool = False,
        say: Callable[[str], None] = print,
    ) -> None:
        self._settings, self._group = settings or Settings(), group
        own = None if stock else settings
        self.guard = Guard(knobs.accelerations(own) if own else [], check, say)
        self._appliers: dict[str, Applier] = {
            knob.name: load_class(knob.code)(self._settings, cores, self.guard) for knob in knobs.KNOBS
        }
        self._active = [self._appliers[name] for name in self._in_play() if own]

    def _in_play(self) -> list[str]:
        changed = self._settings.differences(Settings())
        return [name for name, applier in self._appliers.items() if name in changed or applier.always]

    @contextlib.contextmanager
    def process(self) -> Iterator[None]:
        """Hands the process back as it was: it may be a user's notebook."""
        with contextlib.ExitStack() as undo:
            environment.make_room_for_sockets()
            undo.enter_context(membership(self._group))
            for applier in self._active:
                applier.change_process(undo)
            yield

    def trainer(self, base: Any, *outer: Hook) -> Any:
        """Outermost first: the caller's hooks, the ranks, the knobs in their order, the accelerations, then `base`.

        So a timer sees all that a step costs, and gradients are exchanged before a step that may be taken again.
        """
        ranks = [RankHook(self._group)] if self._group else []
        return hooked(base, [*outer, *ranks, *self._active, self.guard])

    def in_effect(self, trainer: Any) -> Settings:
        """The settings as the running process shows them. The trainer's arguments show only the request."""
        return self._settings.but(**{name: self._appliers[name].read_back(trainer) for name in self._in_play()})

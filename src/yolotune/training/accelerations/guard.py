"""Runs the accelerations, and falls back to plain Ultralytics when one is unavailable, differs or raises."""

import contextlib
import copy
import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

from yolotune.domain.trial import Check, Usage
from yolotune.knobs.declaration import Acceleration
from yolotune.training import device
from yolotune.training.accelerations import Unavailable, described
from yolotune.training.accelerations.checks.audit import Differs
from yolotune.training.accelerations.checks.rehearsal import checked, failed
from yolotune.training.accelerations.memory_net import MemoryNet
from yolotune.training.accelerations.retries import guard_the_step, guarded
from yolotune.training.accelerations.roster import ATTACHED, Entry, Roster
from yolotune.training.accelerations.state import workspace
from yolotune.training.accelerations.state.snapshot import Snapshot
from yolotune.training.compat import distributed, validation
from yolotune.training.overrides import mend_seams, override
from yolotune.training.switch import Switch
from yolotune.training.trainer import Hook, Plain, chain, is_trial, load_class
from yolotune.training.usercode import origin
from yolotune.training.usercode.dependencies import Code, Dependencies

_OWN_LOOP = "the training loop is not as Ultralytics released it."


def _has_own_callbacks(owner: Any, *events: str) -> bool:
    return not all(origin.is_upstream(each) for event in events for each in owner.callbacks.get(event, ()))


class Guard(Hook):
    """The hook that checks and runs all accelerations, and turns off any that fails."""

    dispensable = True

    def __init__(self, declared: Sequence[Acceleration], check: bool, say: Callable[[str], None]) -> None:
        self._declared, self._checking, self._say = declared, check, say
        self._roster = Roster(say)
        self._patches = contextlib.ExitStack()
        self._step_limiter = device.StepLimiter()
        self._in_callbacks = self._stepped = self._in_the_loop = False
        self.check_seconds = 0.0

    def in_effect(self) -> list[str]:
        """Return the names of the accelerations that are on and have an effect.

        Before the first step, all that are on count: only a step can show that one has no effect, and a trial that
        times only the loader runs no step.
        """
        return [entry.name for entry in self._roster.on if not self._stepped or entry.accelerator.in_effect()]

    def usage(self) -> tuple[Usage, ...]:
        return tuple(entry.usage() for entry in self._roster.entries)

    def turned_off(self) -> dict[str, str]:
        return {entry.name: entry.reason for entry in self._roster.entries if entry.reason}

    def take_usage(self) -> tuple[Usage, ...]:
        """Return the usage, and reset the counts."""
        usage = self.usage()
        for entry in self._roster.entries:
            entry.ran = entry.fell_back = 0
        return usage

    def give_up(self, error: Exception) -> None:
        self._patches.close()
        for entry in self._roster.on:
            with contextlib.suppress(Exception):
                self._roster.turn(entry, False)
            self._roster.retire(entry, failed(entry.name, error))
        self._roster.free_memory()

    def _net(self, needed: bool) -> contextlib.AbstractContextManager[Any]:
        at_risk = (
            needed
            and self._roster.trainer.device.type == "cuda"
            and any(entry.holds_memory for entry in self._roster.on)
        )
        return MemoryNet(self._roster.give_up_memory) if at_risk else contextlib.nullcontext()

    def without(self, point: str, plain: Plain) -> Plain:
        return functools.partial(self._plainly, plain) if point == "preprocess_batch" else plain

    def _plainly(self, plain: Plain, batch: Any) -> Any:
        """Convert the batch to plain Ultralytics' form, and preprocess it."""
        for entry in self._roster.entries:
            batch = entry.accelerator.plain_batch(batch)
        return plain(batch)

    def do_train(self, trainer: Any, plain: Plain) -> Any:
        self._in_the_loop = not Dependencies(lambda: [Code(trainer, ["_do_train"], alone=True)]).users_code()
        try:
            return plain()
        finally:
            if not is_trial(trainer):  # the script may go on using the datasets, and nothing reviews its changes then
                for entry in self._roster.on:
                    self._roster.turn_in_the_loaders(entry, False)

    def close(self) -> None:
        """Free the accelerations' memory now. Otherwise it stays in use until the trainer is garbage-collected."""
        self._patches.close()
        if self._roster.trainer is not None:
            workspace.drop(self._roster.trainer)
        for accelerator in self._roster.accelerators:
            accelerator.finish()

    def build_dataset(self, trainer: Any, plain: Plain, path: Any, mode: str, batch: int | None) -> Any:
        with contextlib.ExitStack() as blocks:
            for each in self._declared:
                blocks.enter_context(load_class(each.code).building(trainer))
            dataset, attached = plain(path, mode, batch), {}
        for each in self._declared:
            try:
                attached[each.name] = load_class(each.code).attach(dataset, mode)
            except Exception as error:
                attached[each.name] = described(error)
        if any(attached.values()):
            override(dataset, ATTACHED, attached)
        for entry in self._roster.on:  # after running out of memory, Ultralytics builds its loaders anew
            if isinstance(switch := attached[entry.name], Switch):
                switch.turn(True)
        return dataset

    def _start(self, trainer: Any) -> None:
        """Create the accelerators, check them, and turn on those that pass."""
        self._roster.trainer = trainer
        workspace.of(trainer).inventory.refresh()
        entries = (
            Entry(each.name, load_class(each.code)(trainer), each.in_step, each.in_step and not each.setting)
            for each in self._declared
        )
        self._roster.entries = [entry for entry in entries if not entry.accelerator.is_stock()]
        for entry in self._roster.entries:
            accelerator = entry.accelerator
            refusals = (each for each in self._roster.attached(entry) if isinstance(each, str))
            own_loop = _OWN_LOOP if entry.in_step and not self._in_the_loop else None
            accelerator.audit.on = self._checking
            if (
                reason := own_loop
                or accelerator.dependencies.reason()
                or next(refusals, None)
                or accelerator.unavailable()
            ):
                entry.check = Check(entry.name, "unavailable", reason=reason)
        if self._checking and (available := [entry for entry in self._roster.entries if not entry.check]):
            start = time.perf_counter()
            checks = checked(trainer, {entry.name: entry.accelerator for entry in available})
            self.check_seconds = time.perf_counter() - start
            for entry in available:
                entry.check = checks.get(entry.name)
        for entry in self._roster.entries:
            if entry.check and not entry.check.passed:
                self._roster.retire(entry, entry.check)
                continue
            try:
                self._roster.turn(entry, True)
            except Exception as error:
                self._roster.drop(entry, error)

    def before_callbacks(self, trainer: Any, event: str) -> None:
        self._patches.close()  # a callback may copy or save the model
        for accelerator in self._roster.accelerators:
            accelerator.before_callbacks(trainer, event)
        self._in_callbacks = True
        self._patches.enter_context(self._net(bool(self._roster.entries) and _has_own_callbacks(trainer, event)))

    def after_callbacks(self, trainer: Any, event: str) -> None:
        self._patches.close()
        self._in_callbacks = False
        mend_seams()
        if event == "on_train_start":  # the user's callbacks have made their changes to the model
            self._start(trainer)
        elif event == "on_train_end":
            if self._roster.entries:
                self._say(f"Accelerations: {'; '.join(map(str, self.usage()))}.")
        elif event != "on_train_batch_start":  # for that event, `preprocess_batch` does the review
            self._roster.review(lambda entry: event != "on_train_batch_end" or any(self._roster.attached(entry)))
            self._pass_on(trainer, event)
        if event == "on_train_batch_end":
            self._stepped = True
            self._roster.count_all("steps")
            if self._roster.on:
                self._step_limiter.hold(trainer.device)

    def _pass_on(self, trainer: Any, event: str) -> None:
        for entry in self._roster.on:
            try:
                entry.accelerator.after_callbacks(trainer, event)
            except (Differs, Unavailable) as error:
                self._roster.drop(entry, error)

    def _part(self, trainer: Any, point: str, plain: Plain, everything: bool = False) -> Any:
        """Run one part of training, such as the optimizer step, through the accelerators, with retries."""
        self._roster.review(lambda entry: entry.accelerator.wraps(point))
        if not any(entry.in_step or entry.accelerator.wraps(point) for entry in self._roster.on):
            return plain()
        wrappers = [each for each in self._roster.accelerators if each.wraps(point)]
        is_safe = len(wrappers) == 1 and wrappers[0].is_all_or_nothing(point)
        is_rare = workspace.of(trainer).recording  # most optimizer steps are then replays
        before = None if is_safe else Snapshot(trainer, everything, None if is_rare else point)
        return guarded(self._roster, before, lambda: chain(self._roster.accelerators, point, trainer, plain)())

    def preprocess_batch(self, trainer: Any, plain: Plain, batch: Any) -> Any:
        plainly = functools.partial(self._plainly, plain)
        self._patches.close()
        if not any(entry.in_step for entry in self._roster.on):
            return plainly(batch)
        before, raw = Snapshot(trainer, name="step"), batch
        batch = guarded(
            self._roster,
            before,
            lambda: chain(self._roster.accelerators, "preprocess_batch", trainer, plainly)(copy.copy(raw)),
        )
        self._roster.review(lambda entry: entry.in_step and not entry.accelerator.wraps("optimizer_step"))
        before.keep_random_state()
        guard_the_step(self._roster, self._patches, batch, before)
        return batch

    def optimizer_step(self, trainer: Any, plain: Plain) -> Any:
        return self._part(trainer, "optimizer_step", plain, everything=True)

    def validate(self, trainer: Any, plain: Plain) -> Any:
        together, events = distributed.validates_together(trainer), validation.EVENTS
        with self._net(together or _has_own_callbacks(trainer.validator, *events)):
            if not self._roster.on or together:  # no retry: one rank cannot repeat this alone
                result = chain(self._roster.accelerators, "validate", trainer, plain)()
            else:
                with validation.callbacks_called_once(trainer.validator) as start_attempt:
                    result = self._part(trainer, "validate", lambda: (start_attempt(), plain())[1])
        self._roster.count_all("validations")
        return result

    def final_eval(self, trainer: Any, plain: Plain) -> Any:
        self.close()
        return plain()

    def save_model(self, trainer: Any, plain: Plain) -> Any:
        result = self._part(trainer, "save_model", plain)
        if self._in_callbacks:  # the user's code asked for this save, and may read the file next
            for accelerator in self._roster.accelerators:
                if accelerator.wraps("save_model"):
                    accelerator.finish()
        self._roster.count_all("checkpoints")
        return result

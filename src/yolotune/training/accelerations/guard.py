"""Runs the accelerations, and falls back to plain Ultralytics when one is unavailable, differs or raises."""

import contextlib
import copy
import functools
import gc
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Any

from torch.utils._pytree import tree_flatten

from yolotune.domain.out_of_memory import is_out_of_memory
from yolotune.domain.trial import Check, Usage
from yolotune.knobs.declaration import Acceleration
from yolotune.training import device
from yolotune.training.accelerations import Accelerator, Unavailable, accelerated, blame, described
from yolotune.training.accelerations.checks.audit import Differs, severity
from yolotune.training.accelerations.checks.rehearsal import checked, failed
from yolotune.training.accelerations.memory_net import MemoryNet
from yolotune.training.accelerations.state import workspace
from yolotune.training.accelerations.state.snapshot import Snapshot
from yolotune.training.compat import distributed, loaders, models, validation
from yolotune.training.seams import shadowed
from yolotune.training.switch import Switch
from yolotune.training.trainer import CaptureFailed, Hook, Plain, chain, load_class
from yolotune.training.usercode import origin
from yolotune.training.usercode.dependencies import Code, Dependencies

_ATTACHED = "_yolotune_attached"  # on a dataset: each acceleration's switch, or why it has none
_OWN_LOOP = "the training loop is not as Ultralytics released it."


def _ours_or_raised(error: Exception) -> Exception:
    """Return an error after which a retry makes sense, and raise any other."""
    if lost_capture := CaptureFailed.behind(error):
        raise lost_capture from None
    if blame.is_the_users(error):
        raise error
    return error


def _release_activations(results: Any) -> None:
    """Cut a failed step's results, which Ultralytics' loop still holds, off from what their backward pass needed."""
    for each in tree_flatten(results)[0]:
        with contextlib.suppress(AttributeError, RuntimeError):  # not a tensor, or a view
            each.detach_()


def _has_own_callbacks(owner: Any, *events: str) -> bool:
    return not all(origin.is_upstream(each) for event in events for each in owner.callbacks.get(event, ()))


@dataclass
class _Entry:
    """The guard's record of one acceleration: its state, its counts and its check."""

    name: str
    accelerator: Accelerator
    in_step: bool
    holds_memory: bool
    """Whether it needs more of the device's memory than plain training."""
    on: bool = False
    ran: int = 0
    fell_back: int = 0
    reason: str = ""
    check: Check | None = None
    """The check before the run, or the failure that turned the acceleration off."""
    said: set[str] = field(default_factory=set)

    def usage(self) -> Usage:
        audited = self.accelerator.audit.worst
        checks = filter(None, (self.check, audited and replace(audited, name=self.name)))
        check = max(checks, key=lambda each: (not each.passed, severity(each)), default=None)
        ran, fell_back = self.accelerator.own_counts() or (self.ran, self.fell_back)
        return Usage(self.name, ran, fell_back, self.reason, check, self.accelerator.counted)


class Guard(Hook):
    """The hook that checks and runs all accelerations, and turns off any that fails."""

    dispensable = True

    def __init__(self, declared: Sequence[Acceleration], check: bool, say: Callable[[str], None]) -> None:
        self._declared, self._checking, self._say = declared, check, say
        self._entries: list[_Entry] = []
        self._patches = contextlib.ExitStack()
        self._trainer: Any = None
        self._step_limiter = device.StepLimiter()
        self._in_callbacks = self._stepped = self._in_the_loop = False
        self.check_seconds = 0.0

    @property
    def _on(self) -> list[_Entry]:
        return [entry for entry in self._entries if entry.on]

    @property
    def _accelerators(self) -> list[Accelerator]:
        return [entry.accelerator for entry in self._on]

    def in_effect(self) -> list[str]:
        """Return the names of the accelerations that are on and have an effect.

        Before the first step, all that are on count: only a step can show that one has no effect, and a trial that
        times only the loader runs no step.
        """
        return [entry.name for entry in self._on if not self._stepped or entry.accelerator.in_effect()]

    def usage(self) -> tuple[Usage, ...]:
        return tuple(entry.usage() for entry in self._entries)

    def turned_off(self) -> dict[str, str]:
        return {entry.name: entry.reason for entry in self._entries if entry.reason}

    def take_usage(self) -> tuple[Usage, ...]:
        """Return the usage, and reset the counts."""
        usage = self.usage()
        for entry in self._entries:
            entry.ran = entry.fell_back = 0
        return usage

    def _retire(self, entry: _Entry, check: Check) -> None:
        """Record why an acceleration is off for the rest of the run, and tell the user."""
        entry.check, entry.reason = check, check.reason
        self._say(f"{entry.name} is off, and plain Ultralytics does its work: {check.reason}")

    def _review(self, is_next: Callable[[_Entry], bool] = lambda entry: True) -> None:
        """Turn off each acceleration that now depends on the user's code. A step reviews each only before it works."""
        for entry in filter(is_next, self._on):
            if reason := entry.accelerator.dependencies.reason():
                self._turn(entry, False)
                self._retire(entry, Check(entry.name, "unavailable", reason=reason))

    def give_up(self, error: Exception) -> None:
        self._patches.close()
        for entry in self._on:
            with contextlib.suppress(Exception):
                self._turn(entry, False)
            self._retire(entry, failed(entry.name, error))
        self._free_memory()

    def _free_memory(self) -> None:
        if self._trainer is not None:
            workspace.of(self._trainer).give_up_memory()
            gc.collect()
            device.empty_cache(self._trainer.device)

    def _give_up_memory(self, error: Exception) -> bool:
        """Turn off the accelerations that hold memory, and return whether there were any."""
        holders = [entry for entry in self._on if entry.holds_memory]
        for entry in holders:
            self._turn(entry, False)
            self._retire(entry, failed(entry.name, error))
        self._free_memory()
        return bool(holders)

    def _net(self, needed: bool) -> contextlib.AbstractContextManager[Any]:
        at_risk = needed and self._trainer.device.type == "cuda" and any(entry.holds_memory for entry in self._on)
        return MemoryNet(self._give_up_memory) if at_risk else contextlib.nullcontext()

    def without(self, point: str, plain: Plain) -> Plain:
        return functools.partial(self._plainly, plain) if point == "preprocess_batch" else plain

    def _plainly(self, plain: Plain, batch: Any) -> Any:
        """Convert the batch to plain Ultralytics' form, and preprocess it."""
        for entry in self._entries:
            batch = entry.accelerator.plain_batch(batch)
        return plain(batch)

    def do_train(self, trainer: Any, plain: Plain) -> Any:
        self._in_the_loop = not Dependencies(lambda: [Code(trainer, ["_do_train"], alone=True)]).users_code()
        return plain()

    def close(self) -> None:
        """Free the accelerations' memory now. Otherwise it stays in use until the trainer is garbage-collected."""
        self._patches.close()
        if self._trainer is not None:
            workspace.drop(self._trainer)
        for accelerator in self._accelerators:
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
            setattr(dataset, _ATTACHED, attached)
        for entry in self._on:  # after running out of memory, Ultralytics builds its loaders anew
            if isinstance(switch := attached[entry.name], Switch):
                switch.turn(True)
        return dataset

    def _attached(self, entry: _Entry) -> list[Switch | str | None]:
        return [getattr(loader.dataset, _ATTACHED, {}).get(entry.name) for loader in loaders.of(self._trainer)]

    def _turn(self, entry: _Entry, on: bool) -> None:
        entry.on = False
        if on:
            entry.accelerator.install()
        else:
            entry.accelerator.undo()
        entry.on = on
        for switch in self._attached(entry):
            if isinstance(switch, Switch):
                switch.turn(on)

    def _count_all(self, counted: str) -> None:
        for entry in self._entries:
            if entry.accelerator.counted == counted:
                self._count(entry)

    def _count(self, entry: _Entry) -> None:
        fallback_reason = entry.accelerator.fallback_reason if entry.on else None
        ran = entry.on and fallback_reason is None
        entry.ran, entry.fell_back = entry.ran + ran, entry.fell_back + (not ran)
        line = (
            f"leaves its work to plain Ultralytics for as long as {fallback_reason}"
            if fallback_reason
            else entry.accelerator.remark()
        )
        if line and line not in entry.said:
            entry.said.add(line)
            self._say(f"{entry.name} {line}")

    def _start(self, trainer: Any) -> None:
        """Create the accelerators, check them, and turn on those that pass."""
        self._trainer = trainer
        workspace.of(trainer).inventory.refresh()
        entries = (
            _Entry(each.name, load_class(each.code)(trainer), each.in_step, each.in_step and not each.setting)
            for each in self._declared
        )
        self._entries = [entry for entry in entries if not entry.accelerator.is_stock()]
        for entry in self._entries:
            accelerator = entry.accelerator
            refusals = (each for each in self._attached(entry) if isinstance(each, str))
            own_loop = _OWN_LOOP if entry.in_step and not self._in_the_loop else None
            accelerator.audit.on = self._checking
            if (
                reason := own_loop
                or accelerator.dependencies.reason()
                or next(refusals, None)
                or accelerator.unavailable()
            ):
                entry.check = Check(entry.name, "unavailable", reason=reason)
        if self._checking and (available := [entry for entry in self._entries if not entry.check]):
            start = time.perf_counter()
            checks = checked(trainer, {entry.name: entry.accelerator for entry in available})
            self.check_seconds = time.perf_counter() - start
            for entry in available:
                entry.check = checks.get(entry.name)
        for entry in self._entries:
            if entry.check and not entry.check.passed:
                self._retire(entry, entry.check)
                continue
            try:
                self._turn(entry, True)
            except Exception as error:
                self._turn(entry, False)
                self._retire(entry, failed(entry.name, error))

    def before_callbacks(self, trainer: Any, event: str) -> None:
        self._patches.close()  # a callback may copy or save the model
        for accelerator in self._accelerators:
            accelerator.before_callbacks(trainer, event)
        self._in_callbacks = True
        self._patches.enter_context(self._net(bool(self._entries) and _has_own_callbacks(trainer, event)))

    def after_callbacks(self, trainer: Any, event: str) -> None:
        self._patches.close()
        self._in_callbacks = False
        if event == "on_train_start":  # the user's callbacks have made their changes to the model
            self._start(trainer)
        elif event == "on_train_end":
            if self._entries:
                self._say(f"Accelerations: {'; '.join(map(str, self.usage()))}.")
        elif event != "on_train_batch_start":  # for that event, `preprocess_batch` does the review
            self._review(lambda entry: event != "on_train_batch_end" or any(self._attached(entry)))
            self._pass_on(trainer, event)
        if event == "on_train_batch_end":
            self._stepped = True
            self._count_all("steps")
            if self._on:
                self._step_limiter.hold(trainer.device)

    def _pass_on(self, trainer: Any, event: str) -> None:
        for entry in self._on:
            try:
                entry.accelerator.after_callbacks(trainer, event)
            except (Differs, Unavailable) as error:
                self._turn(entry, False)
                self._retire(entry, failed(entry.name, error))

    def _suspects(self, error: Exception) -> list[list[_Entry]]:
        """Return the groups of accelerations to leave out after an error, in turn. The last group has them all."""
        depths = blame.nearness(error)
        nearest_first = sorted(self._on, key=lambda entry: -depths.get(id(entry.accelerator), -1))
        groups = [[entry] for entry in nearest_first]
        if is_out_of_memory(error):  # where it ran out says little about who has the memory
            holders = [entry for entry in self._on if entry.holds_memory]
            groups = [holders[:1], holders] if holders[1:] else [holders]
        return [group for group in groups if 0 < len(group) < len(nearest_first)] + [nearest_first]

    def _guarded(self, before: Snapshot | None, attempt: Plain, again: Plain | None = None) -> Any:
        """Run `attempt`. On error, restore `before` and retry without some accelerations, and at last without all.

        The accelerations that were left out of a successful retry stay off. If every retry fails, the error is not
        ours, and plain Ultralytics' is raised. A retry calls `again` if it is given.
        """
        try:
            return attempt()
        except Exception as error:
            first = last = _ours_or_raised(error)
        if not self._on:
            raise first
        for suspects in self._suspects(first):
            last.__traceback__ = last.__context__ = last.__cause__ = None  # their frames hold the step's activations
            for entry in suspects:
                self._turn(entry, False)
            if is_out_of_memory(last):
                if before:
                    before.leave_the_device()
                self._free_memory()
            try:
                if before:
                    before.restore()
                result = (again or attempt)()
            except Exception as error:
                last = _ours_or_raised(error)
            else:
                for entry in suspects:
                    self._retire(entry, failed(entry.name, first))
                return result
            for entry in suspects:
                self._turn(entry, True)
        try:
            raise last
        finally:
            del first, last  # or a cycle would keep the step's activations while Ultralytics halves the batch

    def _part(self, trainer: Any, point: str, plain: Plain, everything: bool = False) -> Any:
        """Run one part of training, such as the optimizer step, through the accelerators, with retries."""
        self._review(lambda entry: entry.accelerator.wraps(point))
        if not any(entry.in_step or entry.accelerator.wraps(point) for entry in self._on):
            return plain()
        wrappers = [each for each in self._accelerators if each.wraps(point)]
        is_safe = len(wrappers) == 1 and wrappers[0].is_all_or_nothing(point)
        is_rare = workspace.of(trainer).recording  # most optimizer steps are then replays
        before = None if is_safe else Snapshot(trainer, everything, None if is_rare else point)
        return self._guarded(before, lambda: chain(self._accelerators, point, trainer, plain)())

    def preprocess_batch(self, trainer: Any, plain: Plain, batch: Any) -> Any:
        plainly = functools.partial(self._plainly, plain)
        self._patches.close()
        if not any(entry.in_step for entry in self._on):
            return plainly(batch)
        before, raw = Snapshot(trainer, name="step"), batch
        batch = self._guarded(
            before, lambda: chain(self._accelerators, "preprocess_batch", trainer, plainly)(copy.copy(raw))
        )
        self._review(lambda entry: entry.in_step and not entry.accelerator.wraps("optimizer_step"))
        before.keep_random_state()
        self._guard_the_step(trainer, batch, before)
        return batch

    def _guard_the_step(self, trainer: Any, batch: Any, before: Snapshot) -> None:
        """Patch in guarded forward, loss and backward calls for this step. Ultralytics has no methods to override."""
        network = models.network(trainer)
        plain_forward, plain_loss, plain_scale = trainer.model.forward, network.loss, trainer.scaler.scale
        is_stock = models.only_sends_labels(trainer) and origin.is_upstream(plain_loss)
        workspace.of(trainer).is_fresh = is_stock and origin.is_upstream(network.forward)
        given_out: list[Any] = []

        def our_forward(inputs: Any) -> Any:
            with shadowed(trainer.model, "forward", plain_forward):  # the loss calls it again, for the images
                return accelerated(trainer, self._accelerators, plain_forward, plain_loss, inputs)

        def our_loss(*args: Any) -> Any:
            with shadowed(trainer.model, "forward", plain_forward):  # a user's loss may run the network again
                return chain(self._accelerators, "loss", trainer, plain_loss)(*args)

        def whole_loss() -> Any:
            return models.loss_of(trainer, batch, our_forward, our_loss)

        def forward(inputs: Any, *more: Any, **options: Any) -> Any:
            if more or options:  # the user's code is calling
                return plain_forward(inputs, *more, **options)
            given_out.append(result := self._guarded(before, lambda: our_forward(inputs)))
            if not isinstance(inputs, dict):
                self._patches.enter_context(shadowed(network, "loss", loss))
            return result

        def loss(*args: Any) -> Any:
            given_out.append(result := self._guarded(before, lambda: our_loss(*args), whole_loss))
            return result

        def whole_step() -> None:
            _release_activations([given_out, trainer.loss])
            with models.autocast(trainer):
                losses = whole_loss()[0]
            models.backward(trainer, losses)

        def scale(value: Any) -> Any:
            if value is not trainer.loss:  # the user's code is calling
                return plain_scale(value)
            self._patches.close()
            for accelerator in self._accelerators:
                accelerator.before_backward(trainer)
            if distributed.exchanges_in_backward(trainer):  # no retry: one rank cannot repeat this alone
                return plain_scale(value)
            before.keep_gradients()
            return SimpleNamespace(
                backward=lambda: self._guarded(before, lambda: plain_scale(value).backward(), whole_step)
            )

        self._patches.enter_context(shadowed(trainer.model, "forward", forward))
        self._patches.enter_context(shadowed(trainer.scaler, "scale", scale))

    def optimizer_step(self, trainer: Any, plain: Plain) -> Any:
        return self._part(trainer, "optimizer_step", plain, everything=True)

    def validate(self, trainer: Any, plain: Plain) -> Any:
        together, events = distributed.validates_together(trainer), validation.EVENTS
        with self._net(together or _has_own_callbacks(trainer.validator, *events)):
            if not self._on or together:  # no retry: one rank cannot repeat this alone
                result = chain(self._accelerators, "validate", trainer, plain)()
            else:
                with validation.callbacks_called_once(trainer.validator) as start_attempt:
                    result = self._part(trainer, "validate", lambda: (start_attempt(), plain())[1])
        self._count_all("validations")
        return result

    def final_eval(self, trainer: Any, plain: Plain) -> Any:
        self.close()
        return plain()

    def save_model(self, trainer: Any, plain: Plain) -> Any:
        result = self._part(trainer, "save_model", plain)
        if self._in_callbacks:  # the user's code asked for this save, and may read the file next
            for accelerator in self._accelerators:
                if accelerator.wraps("save_model"):
                    accelerator.finish()
        self._count_all("checkpoints")
        return result

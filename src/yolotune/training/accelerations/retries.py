"""Takes a part of training again, without the accelerations that may have made it fail."""

import contextlib
from types import SimpleNamespace
from typing import Any

from torch.utils._pytree import tree_flatten

from yolotune.domain.out_of_memory import is_out_of_memory
from yolotune.training.accelerations import accelerated, blame
from yolotune.training.accelerations.checks.rehearsal import failed
from yolotune.training.accelerations.roster import Entry, Roster
from yolotune.training.accelerations.state import workspace
from yolotune.training.accelerations.state.snapshot import Snapshot
from yolotune.training.compat import distributed, models
from yolotune.training.seams import shadowed
from yolotune.training.trainer import CaptureFailed, Plain, chain
from yolotune.training.usercode import origin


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


def _suspects(roster: Roster, error: Exception) -> list[list[Entry]]:
    """Return the groups of accelerations to leave out after an error, in turn. The last group has them all."""
    depths = blame.nearness(error)
    nearest_first = sorted(roster.on, key=lambda entry: -depths.get(id(entry.accelerator), -1))
    groups = [[entry] for entry in nearest_first]
    if is_out_of_memory(error):  # where it ran out says little about who has the memory
        holders = [entry for entry in roster.on if entry.holds_memory]
        groups = [holders[:1], holders] if holders[1:] else [holders]
    return [group for group in groups if 0 < len(group) < len(nearest_first)] + [nearest_first]


def guarded(roster: Roster, before: Snapshot | None, attempt: Plain, again: Plain | None = None) -> Any:
    """Run `attempt`. On error, restore `before` and retry without some accelerations, and at last without all.

    The accelerations that were left out of a successful retry stay off. If every retry fails, the error is not
    ours, and plain Ultralytics' is raised. A retry calls `again` if it is given.
    """
    try:
        return attempt()
    except Exception as error:
        first = last = _ours_or_raised(error)
    if not roster.on:
        raise first
    for suspects in _suspects(roster, first):
        last.__traceback__ = last.__context__ = last.__cause__ = None  # their frames hold the step's activations
        for entry in suspects:
            roster.turn(entry, False)
        if is_out_of_memory(last):
            if before:
                before.leave_the_device()
            roster.free_memory()
        try:
            if before:
                before.restore()
            result = (again or attempt)()
        except Exception as error:
            last = _ours_or_raised(error)
        else:
            for entry in suspects:
                roster.retire(entry, failed(entry.name, first))
            return result
        for entry in suspects:
            roster.turn(entry, True)
    try:
        raise last
    finally:
        del first, last  # or a cycle would keep the step's activations while Ultralytics halves the batch


def guard_the_step(roster: Roster, patches: contextlib.ExitStack, batch: Any, before: Snapshot) -> None:
    """Patch in guarded forward, loss and backward calls for this step. Ultralytics has no methods to override."""
    trainer = roster.trainer
    network = models.network(trainer)
    plain_forward, plain_loss, plain_scale = trainer.model.forward, network.loss, trainer.scaler.scale
    is_stock = models.only_sends_labels(trainer) and origin.is_upstream(plain_loss)
    workspace.of(trainer).is_fresh = is_stock and origin.is_upstream(network.forward)
    given_out: list[Any] = []

    def our_forward(inputs: Any) -> Any:
        with shadowed(trainer.model, "forward", plain_forward):  # the loss calls it again, for the images
            return accelerated(trainer, roster.accelerators, plain_forward, plain_loss, inputs)

    def our_loss(*args: Any) -> Any:
        with shadowed(trainer.model, "forward", plain_forward):  # a user's loss may run the network again
            return chain(roster.accelerators, "loss", trainer, plain_loss)(*args)

    def whole_loss() -> Any:
        return models.loss_of(trainer, batch, our_forward, our_loss)

    def forward(inputs: Any, *more: Any, **options: Any) -> Any:
        if more or options:  # the user's code is calling
            return plain_forward(inputs, *more, **options)
        given_out.append(result := guarded(roster, before, lambda: our_forward(inputs)))
        if not isinstance(inputs, dict):
            patches.enter_context(shadowed(network, "loss", loss))
        return result

    def loss(*args: Any) -> Any:
        given_out.append(result := guarded(roster, before, lambda: our_loss(*args), whole_loss))
        return result

    def whole_step() -> None:
        _release_activations([given_out, trainer.loss])
        with models.autocast(trainer):
            losses = whole_loss()[0]
        models.backward(trainer, losses)

    def scale(value: Any) -> Any:
        if value is not trainer.loss:  # the user's code is calling
            return plain_scale(value)
        patches.close()
        for accelerator in roster.accelerators:
            accelerator.before_backward(trainer)
        if distributed.exchanges_in_backward(trainer):  # no retry: one rank cannot repeat this alone
            return plain_scale(value)
        before.keep_gradients()
        return SimpleNamespace(
            backward=lambda: guarded(roster, before, lambda: plain_scale(value).backward(), whole_step)
        )

    patches.enter_context(shadowed(trainer.model, "forward", forward))
    patches.enter_context(shadowed(trainer.scaler, "scale", scale))

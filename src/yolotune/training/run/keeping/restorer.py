"""Makes a trainer that was built as for a new run go on from a saved state.

Ultralytics' own resume is not used: it needs an intact `last.pt`, and cannot extend a finished run.
"""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from yolotune.domain.errors import InputError
from yolotune.training import saving
from yolotune.training.compat import loaders, progress, streams
from yolotune.training.run.keeping.state_file import State
from yolotune.training.seams import shadowed
from yolotune.training.trainer import Hook, Plain


class _OnlyTheEndIsLeft(Exception):
    """The run was stopped after its last epoch."""


class Restorer(Hook):
    def __init__(
        self,
        folder: Path,
        state: State,
        rank: int,
        conditions: Callable[[Any], dict[str, str]],
        say: Callable[[str], None],
    ) -> None:
        self._folder, self._rank, self._conditions, self._say = folder, rank, conditions, say
        self._state: State | None = state
        self._iterations, self._skips_closing = state.iterations, False
        self._until_the_first_batch = contextlib.ExitStack()

    def check_resume(self, trainer: Any, plain: Plain, overrides: Any) -> None:
        plain(overrides)
        trainer.args.resume = str(self._folder / "weights" / "last.pt")  # so results.csv stays, and trackers go on

    def build_optimizer(self, trainer: Any, plain: Plain, *args: Any, **options: Any) -> Any:
        same_choice = {"iterations": self._iterations} if self._iterations and "iterations" in options else {}
        return plain(*args, **options | same_choice)

    def do_train(self, trainer: Any, plain: Plain) -> Any:
        with contextlib.suppress(_OnlyTheEndIsLeft):
            return plain()
        progress.end_training(trainer, self._rank == 0)
        for loader in loaders.of(trainer):
            loaders.close(loader)
        return None

    def close_dataloader_mosaic(self, trainer: Any, plain: Plain) -> Any:
        if not self._skips_closing:
            return plain()
        # The loop would close mosaic again, and restart the workers that have just been restored.
        self._until_the_first_batch.enter_context(shadowed(trainer.train_loader, "reset", lambda: None))
        return None

    def before_callbacks(self, trainer: Any, event: str) -> None:
        if event == "on_pretrain_routine_end" and self._state:
            progress.start_after(trainer, self._state.shared)
        elif event == "on_train_epoch_start" and self._state:
            state, self._state = self._state, None
            self._restore(trainer, state)
        elif event == "on_train_batch_start":
            self._skips_closing = False
            self._until_the_first_batch.close()
        elif event == "on_train_epoch_end":
            trainer.start_epoch = 0  # NaN recovery and `time=` go by it

    def _restore(self, trainer: Any, state: State) -> None:
        now, is_extended = self._conditions(trainer), not trainer.args.time and trainer.epochs > state.epochs
        changed = {name: (then, now.get(name)) for name, then in state.conditions.items() if then != now.get(name)}
        reopens = is_extended and state.epochs_done < trainer.epochs - trainer.args.close_mosaic
        if state.mosaic_is_closed and not reopens:
            trainer._close_dataloader_mosaic()
            self._skips_closing = True
        try:
            progress.restore(trainer, state.shared, state.seconds)
            progress.restore_this_rank(trainer, state.ranks, self._rank, not changed.keys() & set(progress.STREAM))
        except ValueError as error:
            release = changed.get("Ultralytics")  # releases group the optimizer's weights in different ways
            undo = f"Go on with Ultralytics {release[0]}, as before" if release else "Undo that change to the code"
            raise InputError(
                f"The run in {self._folder} cannot go on: {error}.",
                f"{undo}, or give the job another name= to start it anew.",
            ) from None
        if self._rank == 0:
            self._report(trainer, changed)
            if is_extended:
                self._report_the_schedule(trainer, state, reopens and state.mosaic_is_closed)
            self._mend_the_files(trainer, state)
        if state.has_stopped and not is_extended:
            trainer.epoch = state.epochs_done - 1
            raise _OnlyTheEndIsLeft
        trainer.stop = False

    def _report(self, trainer: Any, changed: dict[str, tuple[str, str | None]]) -> None:
        reasons = [
            f"{name} has changed" if name == "the dataset" else f"{name} was {then} and is {now}"
            for name, (then, now) in changed.items()
        ]
        if not streams.is_followed(trainer.train_loader):
            reasons.append("the trainer has a loader of its own")
        if reasons:
            self._say(f"The run goes on, but no longer exactly as an unbroken one: {'; '.join(reasons)}.")

    def _report_the_schedule(self, trainer: Any, state: State, reopens: bool) -> None:
        group = trainer.optimizer.param_groups[0]
        rate, last = group["initial_lr"] * trainer.lf(state.epochs_done), trainer.args.close_mosaic
        mosaic = f" Mosaic comes back until the last {last} epochs." * reopens
        self._say(
            f"The schedule is now that of {trainer.epochs} epochs: the learning rate goes from {group['lr']:.3g} to "
            f"{rate:.3g}, and falls again.{mosaic} A run with {trainer.epochs} from its start would end differently."
        )

    def _mend_the_files(self, trainer: Any, state: State) -> None:
        """Write results.csv and the checkpoints as that epoch did. A kill may have left them behind, ahead or torn."""
        saving.remove_leftovers(self._folder)
        saving.write_whole(trainer.csv, lambda file: file.write_bytes(state.table))
        if trainer.args.save or state.has_stopped:
            setattr(trainer, saving.HELD_ROW, saving.Row.as_it_is(trainer.csv))  # so that no line is held back
            with shadowed(trainer, "epoch", state.epochs_done - 1):
                trainer.save_model()

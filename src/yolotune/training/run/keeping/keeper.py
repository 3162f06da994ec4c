"""Saves a run's state after each epoch, before that epoch's checkpoint and its line of results.csv appear."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from yolotune.knobs import ACCELERATIONS
from yolotune.training import ranks, saving
from yolotune.training.accelerations import described
from yolotune.training.accelerations.checks import compare
from yolotune.training.accelerations.guard import Guard
from yolotune.training.compat import checkpoints, progress, streams
from yolotune.training.run.keeping import results, state_file
from yolotune.training.run.keeping.accumulation import Accumulation
from yolotune.training.run.keeping.restorer import Restorer
from yolotune.training.run.keeping.state_file import State
from yolotune.training.seams import diverted
from yolotune.training.trainer import Hook, Plain
from yolotune.training.usercode import origin

_AFTER_THE_CHECKPOINT = ("on_model_save", "on_fit_epoch_end")


@dataclass(frozen=True)
class Keeping:
    """Tells every rank to keep the run's state."""

    folder: Path
    from_its_state: bool
    conditions: dict[str, str]
    """Those that a trainer does not know, such as the processor's name."""


def _save_whole(plain: Plain, content: Any, target: Any, *args: Any, **options: Any) -> Any:
    if not isinstance(target, str | Path):
        return plain(content, target, *args, **options)
    return saving.write_whole(Path(target), lambda file: plain(content, file, *args, **options))


class Keeper(Hook):
    """The first rank writes the file. It is not dispensable, as the other ranks would wait for it."""

    def __init__(self, keeping: Keeping, rank: int, guard: Guard, say: Callable[[str], None]) -> None:
        self._keeping, self._rank, self._guard, self._say = keeping, rank, guard, say
        self._latest = state = state_file.read(keeping.folder) if keeping.from_its_state else None
        self._accumulation = Accumulation(state.last_step if state else -1)
        self.hooks: list[Hook] = [self, self._accumulation]
        if state:
            self.hooks.append(Restorer(keeping.folder, state, rank, self._conditions, say))
        self._only_after_callbacks = bool(state and state.callbacks_change_it)
        self._of_each_rank: list[Any] | None = None
        self._iterations = state.iterations if state else None
        self._mosaic_is_closed = self._is_saved = self._has_ended = self._has_warned = False

    def _conditions(self, trainer: Any) -> dict[str, str]:
        rounding = [name for name in self._guard.in_effect() if ACCELERATIONS[name].level != "nothing"]
        own = {"the list of accelerations that round": ", ".join(rounding) or "empty"}
        return progress.conditions(trainer) | own | self._keeping.conditions

    def created(self, trainer: Any) -> None:
        self._epochs = trainer.args.epochs
        setattr(trainer, saving.STATE_WRITE, None)

    def get_dataloader(self, trainer: Any, plain: Plain, path: Any, batch: int, rank: int, mode: str) -> Any:
        loader = plain(path, batch, rank, mode)
        if mode == "train":
            streams.follow(loader)
        return loader

    def build_optimizer(self, trainer: Any, plain: Plain, *args: Any, **options: Any) -> Any:
        self._iterations = self._iterations or options.get("iterations")
        return plain(*args, **options)

    def close_dataloader_mosaic(self, trainer: Any, plain: Plain) -> Any:
        self._mosaic_is_closed = True
        return plain()

    def _warn(self, error: BaseException) -> None:
        assert isinstance(error, Exception)
        if not self._has_warned:
            self._has_warned = True
            self._say(
                f"The run's state could not be saved, so it may not go on exactly after a stop: {described(error)}"
            )

    def _gather(self, trainer: Any) -> None:
        own = None
        try:
            own = progress.of_this_rank(trainer, self._rank)
        except Exception as error:
            self._warn(error)
        self._of_each_rank = ranks.gathered(own)

    def _state(self, trainer: Any, table: bytes) -> State | None:
        of_each_rank, self._of_each_rank = self._of_each_rank, None
        try:
            if not (of_each_rank and all(of_each_rank)):
                return None
            return State(
                progress.of_all_ranks(trainer), of_each_rank, self._conditions(trainer), table, self._epochs,
                int(trainer.batch_size), self._iterations, self._accumulation.last_step, self._mosaic_is_closed,
                self._only_after_callbacks, progress.seconds_trained(trainer),
            )  # fmt: skip
        except Exception as error:
            self._warn(error)
            return None

    def _wait(self, trainer: Any) -> None:
        if (writing := getattr(trainer, saving.STATE_WRITE)) and (error := writing.exception()):
            self._warn(error)

    def _write(self, trainer: Any, state: State | None) -> None:
        self._wait(trainer)
        if state:
            self._latest, self._is_saved = state, True
            writing = saving.in_the_background(state_file.write, Path(trainer.save_dir), state)
            setattr(trainer, saving.STATE_WRITE, writing)

    def handle_nan_recovery(self, trainer: Any, plain: Plain) -> Any:
        """Gather the ranks' parts: this is the last call before the checkpoint that all of them make."""
        if not (recovered := plain()) and trainer.args.save:
            self._gather(trainer)
        return recovered

    @property
    def _saves_with_the_checkpoint(self) -> bool:
        return bool(self._of_each_rank) and not self._only_after_callbacks

    def save_metrics(self, trainer: Any, plain: Plain) -> Any:
        if not (self._saves_with_the_checkpoint and checkpoints.writes_the_usual_table(trainer)):
            return plain()
        return setattr(trainer, saving.HELD_ROW, saving.Row.made_aside(trainer, plain))

    def _put_the_row_back(self, trainer: Any) -> None:
        if row := vars(trainer).pop(saving.HELD_ROW, None):
            self._wait(trainer)
            row.put_back()

    def save_model(self, trainer: Any, plain: Plain) -> Any:
        if self._saves_with_the_checkpoint:
            setattr(trainer, saving.HELD_ROW, row := saving.Row.taken_from(trainer))
            self._write(trainer, self._state(trainer, row.whole))
        if "checkpoint" not in self._guard.in_effect():  # which takes the row, and waits in its own thread
            self._put_the_row_back(trainer)
        return plain()

    def before_callbacks(self, trainer: Any, event: str) -> None:
        self._put_the_row_back(trainer)  # if nothing has taken it
        if event == "on_train_epoch_end":
            self._is_saved = False
        writing = getattr(trainer, saving.STATE_WRITE, None)
        if writing and not writing.done() and checkpoints.may_be_read(trainer, event):
            self._wait(trainer)

    def after_callbacks(self, trainer: Any, event: str) -> None:
        """Save the state again if the user's callbacks, or `time=`, have changed it since the checkpoint."""
        if event != "on_fit_epoch_end" or self._has_ended:
            return
        callbacks = (each for name in _AFTER_THE_CHECKPOINT for each in trainer.callbacks.get(name, ()))
        may_differ = trainer.args.time or not all(map(origin.is_upstream, callbacks))
        if ranks.slowest(bool(may_differ) or not (self._is_saved or self._rank))[0]:
            self._gather(trainer)
            if self._rank == 0:
                self._save_what_has_changed(trainer)

    def _save_what_has_changed(self, trainer: Any) -> None:
        earlier = self._latest if self._is_saved else None
        if not earlier:
            saving.wait_for_writes()  # the checkpoint's holds back the epoch's row
        state = self._state(trainer, earlier.table if earlier else trainer.csv.read_bytes())
        if state and earlier:
            if compare.identical([state.shared, state.ranks], [earlier.shared, earlier.ranks]):
                return
            self._only_after_callbacks = not trainer.args.time
            state = replace(state, callbacks_change_it=self._only_after_callbacks)
        self._write(trainer, state)

    def final_eval(self, trainer: Any, plain: Plain) -> Any:
        self._has_ended = True
        self._wait(trainer)
        with diverted(torch, "save", _save_whole):  # it rewrites best.pt, which the state cannot make again
            return plain()

    def do_train(self, trainer: Any, plain: Plain) -> Any:
        try:
            outcome = plain()
            if self._rank == 0 and self._latest and self._latest.has_stopped:
                self._write(trainer, replace(self._latest, results=results.packed(trainer)))
        finally:
            self._wait(trainer)
        return outcome

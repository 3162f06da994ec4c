"""Writes the checkpoint in a thread, from a snapshot, while the next epoch starts."""

from concurrent.futures import Future
from pathlib import Path
from typing import Any

from yolotune.domain import errors
from yolotune.domain.errors import YolotuneError
from yolotune.domain.trial import Check
from yolotune.training import ranks, saving
from yolotune.training.accelerations import AS_PLANNED, Accelerator, Unavailable, described
from yolotune.training.accelerations.checks import compare
from yolotune.training.compat import checkpoints
from yolotune.training.trainer import Plain, is_trial
from yolotune.training.usercode.dependencies import Code


def _write(trainer: Any, snapshot: Any, row: saving.Row | None = None) -> None:
    """Save the snapshot in a temporary folder, and rename each file into place.

    last.pt is renamed last, so that a run that is killed before best.pt is in place repeats the epoch.
    """
    trainer.wdir.mkdir(parents=True, exist_ok=True)
    saving.remove_leftovers(trainer.wdir)
    with saving.own_folder(trainer.wdir) as folder:
        stand_in = checkpoints.saving_into(snapshot, Path(folder))
        if row and row.whole:
            stand_in.csv = Path(folder, "results.csv")
            stand_in.csv.write_bytes(row.whole)
        checkpoints.save(stand_in)
        saving.wait_for_the_state(snapshot)
        for file in sorted(stand_in.wdir.glob("*.pt"), key=lambda file: file == stand_in.last):
            saving.put_in_place(file, checkpoints.destination(trainer, file.name))
        if row:
            row.put_back()


class Checkpoint(Accelerator):
    counted = "checkpoints"
    rehearsed = False

    def __init__(self, trainer: Any) -> None:
        super().__init__(trainer)
        self._writing: Future[None] | None = None
        self._snapshot: Any = None
        self._row: saving.Row | None = None

    def depends_on(self) -> list[Code]:
        return checkpoints.code_of_saving(self.trainer)

    def unavailable(self) -> str | None:
        return checkpoints.why_not_in_background(self.trainer)

    def _saved_both_ways(self, folder: Path) -> list[Any]:
        plain, saved = checkpoints.saving_into(self.trainer, folder), []
        plain.epoch, plain.read_results_csv = 0, dict
        plain.fitness, plain.save_period = float("inf"), -1  # so that it writes one file
        checkpoints.save(checkpoints.with_average_on_the_host(plain))
        saved.append(checkpoints.contents(plain.last))
        if snapshot := checkpoints.snapshot(plain):
            _write(plain, snapshot)
            saved.append(checkpoints.contents(plain.last))
        return saved

    def own_check(self) -> Check:
        if ranks.is_first():
            try:
                self.trainer.wdir.mkdir(parents=True, exist_ok=True)
                with saving.own_folder(self.trainer.wdir) as folder:
                    saved = self._saved_both_ways(Path(folder))
            except OSError as error:
                raise Unavailable(f"files in {self.trainer.wdir} cannot be replaced in one step: {error}.") from None
            if not compare.identical(saved[0], saved[-1]):
                return Check("", "differs", reason="its checkpoint differs from plain Ultralytics'.")
        return Check("", "equal", 0.0, 0.0)

    def save_model(self, trainer: Any, plain: Plain) -> Any:
        self.finish()
        self._row = saving.Row.taken_from(trainer)
        try:
            self._snapshot = None if self.fallback_reason else checkpoints.snapshot(trainer)
        finally:
            if not self._snapshot:
                saving.wait_for_the_state(trainer)
                self._row.put_back()
        self.fallback_reason = self.fallback_reason or (None if self._snapshot else AS_PLANNED)
        if not self._snapshot:
            return plain()
        self._writing = saving.in_the_background(_write, trainer, self._snapshot, self._row)
        return True

    def before_callbacks(self, trainer: Any, event: str) -> None:
        """Wait for the write before any callback that may read the checkpoint.

        A trial always waits, so that it counts the whole cost of the write, and times nothing else during it.
        """
        if self._writing and (self._writing.done() or checkpoints.may_be_read(trainer, event) or is_trial(trainer)):
            self.finish()

    def finish(self) -> None:
        """Wait for the write. If it failed, save in place as plain Ultralytics does, which needs half the space."""
        (writing, snapshot), self._writing, self._snapshot = (self._writing, self._snapshot), None, None
        if not (error := writing and writing.exception()):
            return
        assert self._row
        self._row.put_back()
        if isinstance(error, Exception):  # Polars, which reads results.csv, raises Ctrl-C in the writing thread too
            self.fallback_reason = f"writing the checkpoint of epoch {snapshot.epoch + 1} failed: {described(error)}"
        try:
            checkpoints.save(snapshot)
        except OSError as again:  # this would have ended plain Ultralytics' run too
            cause = f"The checkpoint of epoch {snapshot.epoch + 1} could not be written in {self.trainer.wdir}"
            raise YolotuneError(f"{cause}: {again.strerror or again}.", errors.remedy(again)) from None

    undo = finish

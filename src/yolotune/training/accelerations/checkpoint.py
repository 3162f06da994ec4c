"""Takes one snapshot, and writes the checkpoint from it while the next epoch starts."""

import errno
import os
import shutil
import tempfile
import weakref
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from yolotune import storage
from yolotune.domain.errors import YolotuneError
from yolotune.domain.trial import Check
from yolotune.training import compare, ranks, workspace
from yolotune.training.accelerations import AS_PLANNED, Accelerator, described
from yolotune.training.compat import checkpoints
from yolotune.training.trainer import Plain

_UNFINISHED = ".yolotune-saving"
_WRITES: "weakref.WeakSet[Future[None]]" = weakref.WeakSet()


def _let_writes_end() -> None:
    """A worker that is forked meanwhile would inherit the writer's locks."""
    for write in list(_WRITES):
        write.exception()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_let_writes_end)


def _put_in_place(file: Path, target: Path) -> None:
    with file.open("rb+") as written:
        os.fsync(written.fileno())
    try:
        file.replace(target.resolve())
    except OSError as error:  # Windows replaces no file that is open, and a link may lead to another disk
        if error.errno not in {errno.EACCES, errno.EXDEV}:
            raise
        shutil.copyfile(file, target)


def _write(trainer: Any, snapshot: Any) -> None:
    """best.pt comes before last.pt, so that a run that is killed in between repeats the epoch."""
    try:
        shutil.rmtree(snapshot.wdir, ignore_errors=True)
        snapshot.wdir.mkdir(parents=True)
        checkpoints.save(snapshot)
        for file in sorted(snapshot.wdir.iterdir(), key=lambda file: file == snapshot.last):
            _put_in_place(file, checkpoints.destination(trainer, file.name))
    finally:
        shutil.rmtree(snapshot.wdir, ignore_errors=True)


class Checkpoint(Accelerator):
    counted = "checkpoints"

    def __init__(self, trainer: Any) -> None:
        super().__init__(trainer)
        self._writing: Future[None] | None = None
        self._epoch = 0

    def unavailable(self) -> str | None:
        return checkpoints.why_not_apart(self.trainer)

    def own_check(self) -> Check:
        if ranks.is_first():
            with tempfile.TemporaryDirectory(dir=self.trainer.save_dir, prefix=_UNFINISHED) as folder:
                plain = checkpoints.saving_into(self.trainer, Path(folder))
                plain.epoch, plain.read_results_csv = 0, dict
                saved = []
                for stand_in in filter(None, (checkpoints.snapshot(plain, plain.wdir), plain)):
                    stand_in.fitness, stand_in.save_period = float("inf"), -1  # so that it writes one file
                    checkpoints.save(stand_in)
                    saved.append(checkpoints.contents(plain.last))
            if not compare.identical(saved[0], saved[-1]):
                return Check("", "differs", reason="its checkpoint differs from plain Ultralytics'.")
        return Check("", "equal", 0.0, 0.0)

    def save_model(self, plain: Plain) -> Any:
        trainer = self.trainer
        snapshot = None if self.aside else checkpoints.snapshot(trainer, trainer.wdir / _UNFINISHED)
        self.aside = self.aside or (None if snapshot else AS_PLANNED)
        if not snapshot:
            return plain()
        threads = ThreadPoolExecutor(1)
        self._writing, self._epoch = threads.submit(_write, trainer, snapshot), trainer.epoch + 1
        _WRITES.add(self._writing)
        threads.shutdown(wait=False)
        return True

    def before_callbacks(self, event: str) -> None:
        """A burst always waits, so that it counts the whole cost and times nothing beside it."""
        if self._writing and (
            self._writing.done() or checkpoints.may_be_read(self.trainer, event) or workspace.is_piece(self.trainer)
        ):
            self.finish()

    def finish(self) -> None:
        writing, self._writing = self._writing, None
        if not (error := writing and writing.exception()):
            return
        if isinstance(error, OSError):
            raise YolotuneError(
                f"The checkpoint of epoch {self._epoch} could not be written in {self.trainer.wdir}: "
                f"{error.strerror or error}. Earlier ones are whole.",
                f"{storage.remedy(error)} Then go on with resume=True.",
            )
        assert isinstance(error, Exception)
        self.aside = f"writing the checkpoint of epoch {self._epoch} failed: {described(error)}"
        if self.trainer.epoch + 1 == self._epoch:  # the trainer has not moved on, so nothing is lost
            checkpoints.save(self.trainer)

    def undo(self) -> None:
        self.finish()

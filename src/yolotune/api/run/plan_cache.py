"""Caches tuned plans. A plan is reused while the machine, the software versions and the job still match."""

import contextlib
import math
from collections.abc import Iterable

from yolotune.domain import records
from yolotune.domain.errors import YolotuneError
from yolotune.domain.job import Context
from yolotune.domain.options import Level
from yolotune.domain.result import Result
from yolotune.inputs import upstream
from yolotune.report.files import Outputs
from yolotune.store import folders, history
from yolotune.store.journal import machine_key
from yolotune.store.results import read_result


class PlanCache:
    """The cache entry for one job's plan."""

    def __init__(self, context: Context, code: str, cpu_ranks: bool, allow: Level) -> None:
        key = records.digest(
            *machine_key(context),
            (upstream.unrecorded_files(), code, context.spawns_workers, cpu_ranks, allow),
            history.speed_facts(context),
        )
        self._context = context
        self.files = Outputs.beside(folders.place("plans", key) / "yolotune.yaml")
        self._left_out = self.files.config.with_name("left-out.json")

    def _still_fits(self, result: Result) -> bool:
        """Return whether the plan fits in the memory that is free now. Other jobs may have taken some since."""
        assert result.plan
        needs, machine = result.plan.footprint, self._context.machine
        if not needs or not result.baseline or result.plan.settings == result.baseline.settings:
            return True
        gpus = self._context.gpus(result.plan.settings.devices)
        rooms = [(needs.ram_bytes, machine.memory.available_bytes), (needs.shm_bytes, machine.shm.free_bytes)]
        rooms += [(needs.gpu_bytes, gpu.free_bytes) for gpu in gpus]
        return all(room is None or need <= room for need, room in rooms)

    def take(self) -> Result | None:
        """Return the cached result, or None if there is none that still suits this job."""
        with contextlib.suppress(YolotuneError):
            result = read_result(self.files.json)
            # Tune again if the epoch count changed more than twofold: it decides which setup costs pay off.
            similar_length = abs(math.log2(result.job.epochs / self._context.job.epochs)) <= 1
            if result.plan and self.files.plan.exists() and similar_length and self._still_fits(result):
                return result
        return None

    def put(self, result: Result) -> None:
        with contextlib.suppress(YolotuneError, OSError):  # the plan is still used if the cache is read-only
            self.files.write(result)
            self._left_out.unlink(missing_ok=True)

    def left_out(self) -> list[str]:
        """Return the plan's accelerations that a real run could not keep up."""
        return history.LEFT_OUT.read(self._left_out)

    def leave_out(self, names: Iterable[str]) -> None:
        history.LEFT_OUT.write(self._left_out, sorted({*self.left_out(), *names}))

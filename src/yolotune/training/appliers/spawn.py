"""Gives loaders their options, and starts their spawned workers in parallel.

torch starts them one by one, and each start blocks until that worker has imported torch and read its dataset.
"""

import functools
import multiprocessing
import os
import pickle
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing.reduction import ForkingPickler
from typing import Any

from yolotune.domain.errors import YolotuneError
from yolotune.training.compat import loaders, state
from yolotune.training.trainer import Hook, Plain, is_trial
from yolotune.training.usercode import carry, workers

_PICKLING = threading.Lock()  # pickling a tensor moves it to shared memory, which two threads must not do at once
_Preparations = list[Callable[[], None]] | None
"""Functions that a worker runs first. With None it imports the main module instead, as Python normally does."""


class _Task:
    """A worker's function and arguments. They arrive as bytes, so that the pipe is read before torch is imported."""

    def __init__(self, target: Callable[..., Any], args: tuple[Any, ...], first: _Preparations) -> None:
        self._target, self._args, self.first = target, args, first

    def __reduce__(self) -> tuple[Any, ...]:
        with _PICKLING:
            call = self.first or [], self._target, self._args
            content = ForkingPickler.dumps(call) if self.first is None else workers.dumps(*call)
            return ForkingPickler.loads, (bytes(content),)


def _carry_out(call: tuple[Any, ...]) -> None:
    preparations, target, args = call[-3:]
    for prepare in preparations:
        prepare()
    target(*args)


class _Starting:
    """A process that starts in the background. Reading its `pid` waits for the start, and raises any error from it."""

    _started: "Future[None]"

    def __init__(self, process: Any, task: _Task) -> None:
        self._process, self._task = process, task

    def _start(self) -> None:
        if self._task.first is not None:
            try:
                with workers.without_the_script():
                    self._process.start()
                return
            except (
                pickle.PicklingError,
                TypeError,
                RuntimeError,
            ) as error:  # the code holds a lock, a file or the like
                if workers.fence or workers.has_a_main_guard() is False:
                    raise YolotuneError(
                        f"The script's code cannot be sent to a loader worker: {error}.",
                        "Put its training under `if __name__ == '__main__':`, or use workers=0.",
                    ) from error
                self._task.first = None
        self._process.start()

    def start(self) -> None:
        self._process.daemon = True
        threads = ThreadPoolExecutor(1)
        self._started = threads.submit(self._start)
        threads.shutdown(wait=False)

    def is_alive(self) -> bool:
        return not self._started.exception() and self._process.is_alive()

    def join(self, timeout: float | None = None) -> None:
        if not self._started.exception():
            self._process.join(timeout)

    def __getattr__(self, name: str) -> Any:
        if name == "pid":  # torch asks for it once all have been started
            self._started.result()
        return getattr(self._process, name)


def parallel_start_context(method: str, first: _Preparations = None) -> Any:
    """Return a multiprocessing context for a DataLoader, whose workers start in parallel."""
    plain: Any = multiprocessing.get_context(method)

    class Context(type(plain)):  # type: ignore[misc]
        def Process(self, target: Callable[..., Any], args: tuple[Any, ...]) -> _Starting:
            task = _Task(target, args, first)
            return _Starting(plain.Process(target=_carry_out, args=(task,)), task)

    return Context()


class Loaders(Hook):
    """Gives each loader the options that the knobs ask for, and starts its spawned workers in parallel."""

    def __init__(self, options: Callable[[str], dict[str, Any]], own_code: bool, say: Callable[[str], None]) -> None:
        self._options, self._own_code, self._say = options, own_code, say

    def _preparations(self, trainer: Any) -> _Preparations:
        """Return the user's patches for a worker, or None where it imports the script, as in plain Ultralytics."""
        if workers.fence or carry.has_received():
            return workers.preparations()
        imports_it = trainer.device.type == "cuda" and workers.has_a_main_guard()
        return workers.preparations() if self._own_code and not imports_it else None

    def get_dataloader(self, trainer: Any, plain: Plain, path: Any, batch: int, rank: int, mode: str) -> Any:
        chosen = os.environ.get("YOLOTUNE_START_METHOD") or multiprocessing.get_start_method(allow_none=True)
        method = chosen or multiprocessing.get_all_start_methods()[0]
        options = self._options(mode)
        if method != "fork":
            options["multiprocessing_context"] = parallel_start_context(method, self._preparations(trainer))
        build = functools.partial(plain, path, batch, rank, mode)
        if is_trial(trainer):
            return loaders.built_with(trainer, build, mode, options, late=True)
        draws = state.host_random_state()
        try:
            return loaders.built_with(trainer, build, mode, options, late=False)
        except loaders.NotStarted as error:
            self._say(f"Ultralytics starts its own workers, as the plan's could not be started: {error}.")
        state.set_host_random_state(draws)  # building a dataset draws random numbers
        return build()

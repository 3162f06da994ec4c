"""Starts the other ranks of a real run, watches them, and ends them."""

import contextlib
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator

from yolotune.inputs import installed
from yolotune.store import pickles
from yolotune.store.scratch import scratch_folder
from yolotune.training.lifeline import exit_with_children
from yolotune.training.ranks import Group

_PROGRAM = "yolotune.training.run.join"
_PATIENCE = 5  # seconds for rank 0 to notice a dead rank by itself; NCCL never does


@contextlib.contextmanager
def started(run: object, size: int, warn: Callable[[str], None]) -> Iterator[tuple[Group, Callable[[], None]]]:
    """Start the other ranks on the `Run`. Yield this process's group, and a function that ends them."""
    with scratch_folder() as folder:
        name, finished = str(folder), threading.Event()
        pickles.pack(folder / "run", run)
        env = installed.child_environment(os.environ) | {
            "YOLO_VERBOSE": "false",
            "YOLO_OFFLINE": "true",
            "TMPDIR": name,
        }
        env["YOLOTUNE_WORKDIR"] = os.getcwd()  # they start elsewhere, so as not to import an Ultralytics from here
        commands = ([sys.executable, "-m", _PROGRAM, name, str(rank), str(os.getpid())] for rank in range(1, size))
        ranks = [subprocess.Popen(command, cwd=name, env=env, start_new_session=True) for command in commands]

        def kill() -> None:
            for rank in ranks:
                rank.kill()
                rank.wait()
                if sys.platform != "win32":
                    with contextlib.suppress(OSError):
                        os.killpg(rank.pid, 9)

        def end() -> None:
            if not finished.is_set():
                finished.set()
                kill()

        def watch() -> None:
            while not finished.wait(0.2):
                if any(rank.poll() for rank in ranks):
                    kill()
                    if not finished.wait(_PATIENCE):
                        warn("Another rank has died, and this one cannot go on without it.")
                        exit_with_children(1)

        threading.Thread(target=watch, daemon=True).start()
        try:
            yield Group.local(0, size, folder), end
        finally:
            end()

"""Starts, follows and ends the processes that import torch."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil

from yolotune.domain import records
from yolotune.domain.protocol import Order
from yolotune.inputs import installed
from yolotune.probe.processes import is_alive, with_descendants
from yolotune.probe.storage import can_be_tmpdir
from yolotune.store import folders, pickles
from yolotune.store.scratch import scratch_folder

_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


def sealed_environment(scratch: Path) -> dict[str, str]:
    """Return a child's environment, with separate Ultralytics settings.

    The user's own settings are then never rewritten, and their experiment trackers never start.
    """
    config = scratch / "config" / "Ultralytics"
    config.mkdir(parents=True, exist_ok=True)
    env = {k: v for k, v in os.environ.items() if k not in _RANK_VARIABLES and not k.startswith("ULTRALYTICS_API")}
    env |= {"YOLO_CONFIG_DIR": str(config.parent), "YOLO_AUTOINSTALL": "false", "YOLOTUNE_WORKDIR": os.getcwd()}
    env |= {"YOLOTUNE_FOLDERS": json.dumps(installed.folders()), "NO_ALBUMENTATIONS_UPDATE": "1"}
    env |= {"YOLOTUNE_SCRATCH": str(scratch), "YOLOTUNE_CACHE": str(folders.cache_dir())}
    return installed.child_environment(env)


def _is_cleanup_helper(process: psutil.Process) -> bool:
    """Return whether this is a helper that frees semaphores (and queued batches on macOS), and then exits by itself."""
    with contextlib.suppress(psutil.Error, OSError):
        return any(name in " ".join(process.cmdline()) for name in ("resource_tracker", "torch_shm_manager"))
    return False


def _end(pid: int) -> None:
    family = with_descendants(pid)
    for process in family:
        with contextlib.suppress(psutil.Error, OSError):
            if not _is_cleanup_helper(process):
                process.kill()
    deadline = time.monotonic() + 5
    while time.monotonic() < deadline and any(map(is_alive, family)):  # the next trial needs their memory back
        time.sleep(0.005)
    if sys.platform != "win32":
        with contextlib.suppress(OSError):
            os.killpg(pid, signal.SIGKILL)  # workers whose parent died first are no longer in the tree
        for process in family:
            for leftover in Path("/dev/shm").glob(f"torch_{process.pid}_*"):
                with contextlib.suppress(OSError):
                    leftover.unlink()


class Child:
    """The processes that carry out one order."""

    def __init__(self, order: Order, processes: list["subprocess.Popen[str]"], forked: bool) -> None:
        self.folder = Path(order.folder)
        self.states: list[dict[str, Any]] = [{} for _ in range(order.ranks)]
        """Each rank's events so far, merged: pid, then result, error or exit."""
        self.log = ""
        self._processes, self._forked = processes, forked
        self._read: dict[str, int] = {}
        self._sent = 0

    def send(self, payload: Any) -> None:
        """Send the child its first piece of work, or the next one after it has answered."""
        self.poll()
        self.log = ""
        for state in self.states:
            state.pop("result", None)
        pickles.pack(partial := self.folder / "payload", payload)
        partial.replace(self.folder / f"payload-{self._sent}")
        self._sent += 1

    def _new_lines(self, name: str) -> str:
        try:
            with (self.folder / name).open("rb") as file:
                file.seek(self._read.get(name, 0))
                new = file.read()
        except OSError:
            return ""
        new = new[: new.rfind(b"\n") + 1]
        self._read[name] = self._read.get(name, 0) + len(new)
        return new.decode(errors="replace")

    def poll(self) -> bool:
        """Read the new events and log lines, and return whether any rank showed progress."""
        progress = False
        for rank, state in enumerate(self.states):
            code = self._processes[0 if self._forked else rank].poll()
            for line in self._new_lines(f"events-{rank}").splitlines():
                with contextlib.suppress(ValueError):  # a full disk can cut a line short
                    state |= json.loads(line)
                progress = True
            if code is not None:
                state.setdefault("exit", code)
        self.log = (self.log + self._new_lines("log"))[-200_000:]
        return progress

    def _total(self, reading: Callable[[psutil.Process], float]) -> float | None:
        """Sum a reading over the ranks and their workers, or over the host while it imports torch. None if unknown."""
        pids = [state["pid"] for state in self.states if "pid" in state] or [each.pid for each in self._processes]
        try:
            return sum(reading(process) for pid in pids for process in with_descendants(pid) if is_alive(process))
        except (psutil.Error, OSError):
            return None

    def ram_bytes(self) -> float | None:
        return self._total(lambda process: process.memory_info().rss)

    def may_be_computing(self) -> bool:
        before = self._total(lambda process: sum(process.cpu_times()[:2]))
        time.sleep(0.2)
        after = self._total(lambda process: sum(process.cpu_times()[:2]))
        return before is None or after is None or after - before > 0.3 * 0.2

    def has_ended(self) -> bool:
        self.poll()
        return any(state.keys() & {"error", "exit"} for state in self.states)

    @property
    def succeeded(self) -> bool:
        return all("result" in state for state in self.states)

    @property
    def failures(self) -> list[dict[str, Any]]:
        return [state for state in self.states if "result" not in state and state.keys() & {"error", "exit"}]

    def end(self) -> None:
        self.poll()
        pids = [state["pid"] for state in self.states if "pid" in state]
        for pid in pids:
            _end(pid)
        if not self._forked or len(pids) < len(self.states):
            for process in self._processes:
                _stop(process)


def _stop(process: "subprocess.Popen[str]") -> None:
    if process.poll() is None:
        _end(process.pid)
    with contextlib.suppress(OSError):
        assert process.stdin
        process.stdin.close()
    process.wait()


class Children:
    """Starts and ends child processes.

    Where forking is safe, one host process imports torch right away and forks each child. Elsewhere each child starts
    from scratch.
    """

    def __init__(self, scratch: Path, fresh: bool = False) -> None:
        """With `fresh`, no child inherits anything imported. Importing Ultralytics changes torch's threads."""
        self._scratch = scratch
        self._env = sealed_environment(scratch) | {"YOLO_OFFLINE": "true", "PYTHONUNBUFFERED": "1", "PYTHONUTF8": "1"}
        self._folders = contextlib.ExitStack()
        short = scratch if can_be_tmpdir(str(scratch)) else self._folders.enter_context(scratch_folder("/tmp"))
        self._env["TMPDIR"] = str(short)
        self._forks = (
            not fresh and sys.platform == "linux" and os.environ.get("YOLOTUNE_START_METHOD", "fork") == "fork"
        )
        self._host = self._launch() if self._forks else None
        self._count = 0
        self._alive: list[Child] = []

    def _launch(self, *rank: int) -> "subprocess.Popen[str]":
        command = [sys.executable, "-m", "yolotune.training.worker", *map(str, (os.getpid(), *rank))]
        return subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd=self._scratch,
            env=self._env,
            text=True,
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )

    def start(self, action: str, payload: Any, ranks: int = 1) -> Child:
        self._count += 1
        folder = self._scratch / f"{action}-{self._count}"
        folder.mkdir()
        order = Order(action, str(folder), ranks)
        if self._host and self._host.poll() is not None:
            self._host = self._launch()
        processes = [self._host] if self._host else [self._launch(rank) for rank in range(ranks)]
        for process in processes:
            with contextlib.suppress(OSError):  # if the process has died, `poll` reports it
                print(json.dumps(records.plain(order)), file=process.stdin, flush=True)
        self._alive.append(child := Child(order, processes, forked=self._forks))
        try:
            child.send(payload)
        except BaseException:
            self.end(child)
            raise
        return child

    def end(self, child: Child) -> None:
        child.end()
        self._alive.remove(child)
        shutil.rmtree(child.folder, ignore_errors=True)

    def close(self) -> None:
        for child in list(self._alive):
            self.end(child)
        if self._host:
            _stop(self._host)
        self._folders.close()


@contextlib.contextmanager
def trial_pool(fresh: bool = False) -> Iterator[tuple[Path, Children]]:
    """Yield a scratch folder and child processes that several jobs can use in turn. torch starts loading at once."""
    with scratch_folder() as scratch, contextlib.closing(Children(scratch, fresh)) as children:
        yield scratch, children

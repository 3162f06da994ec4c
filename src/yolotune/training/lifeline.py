"""Ends a child process, and its loader workers, when the process that owns it is gone."""

import contextlib
import os
import subprocess
import sys
import threading
import time

import psutil

from yolotune.probe.processes import is_alive


def _end_children() -> None:
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            child.kill()


def exit_with_children(code: int) -> None:
    _end_children()
    os._exit(code)


def start_over(command: list[str], env: dict[str, str]) -> None:
    """Replace this process with the command, which frees its GPU memory. Windows runs it as a child instead."""
    _end_children()
    sys.stdout.flush()
    sys.stderr.flush()
    if sys.platform == "win32":
        os._exit(subprocess.call(command, env=env))
    os.execve(command[0], command, env)


def die_with(pid: int) -> None:
    try:
        owner = psutil.Process(pid)
    except psutil.NoSuchProcess:
        os._exit(1)

    def watch() -> None:
        while is_alive(owner):
            time.sleep(0.25)
        exit_with_children(1)

    threading.Thread(target=watch, daemon=True).start()

"""Ends a child process, and its loader workers, when the process that owns it is gone."""

import contextlib
import os
import threading
import time

import psutil


def _alive(owner: psutil.Process) -> bool:
    try:
        return owner.is_running() and owner.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def exit_with_children(code: int) -> None:
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            child.kill()
    os._exit(code)


def die_with(pid: int) -> None:
    try:
        owner = psutil.Process(pid)
    except psutil.NoSuchProcess:
        os._exit(1)

    def watch() -> None:
        while _alive(owner):
            time.sleep(0.25)
        exit_with_children(1)

    threading.Thread(target=watch, daemon=True).start()

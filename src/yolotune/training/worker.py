"""The far side of the process boundary: `python -m yolotune.training.worker OWNER_PID [RANK]`.

Without a rank it imports torch once and forks a fresh process for each rank of each order on its standard input. It
never touches a device or runs a model itself. With a rank it carries out one order.
"""

import contextlib
import dataclasses
import functools
import importlib
import json
import multiprocessing
import os
import socket
import sys
import threading
import time
import traceback
from pathlib import Path
from typing import Any

from yolotune import storage
from yolotune.domain.errors import InputError
from yolotune.domain.protocol import Order
from yolotune.training.lifeline import die_with

_PRELOAD = ("ultralytics", "torchvision", "torch._dynamo", "yolotune.training.burst", "yolotune.training.survey")


def _refuse_network(event: str, args: tuple[Any, ...]) -> None:
    lookup = event in {"socket.getaddrinfo", "socket.gethostbyname"}
    if lookup or (event in {"socket.connect", "socket.sendto"} and args[0].family in (socket.AF_INET, socket.AF_INET6)):
        raise ConnectionRefusedError("yolotune allows no network during a sweep")


def _emit(order: Order, rank: int, **event: Any) -> None:
    with open(Path(order.folder) / f"events-{rank}", "a", encoding="utf-8") as file:
        file.write(json.dumps(storage.plain(event)) + "\n")


def _perform(order: Order, rank: int) -> Any:
    last_beat = 0.0

    def beat() -> None:
        nonlocal last_beat
        if time.monotonic() - last_beat > 0.5:
            last_beat = time.monotonic()
            _emit(order, rank, beat=True)

    if order.action == "stage":
        from yolotune.dataset.stage import stage_sample

        return stage_sample(**storage.unpack(Path(order.folder) / "payload"))

    importing = _preload()
    from yolotune.training import burst, survey, verify
    from yolotune.training.compat import environment

    environment.cut_integrations()
    environment.refuse_downloads()
    environment.use_folders(json.loads(os.environ["YOLOTUNE_FOLDERS"]))
    beat()
    payload = storage.unpack(Path(order.folder) / "payload")
    if order.action == "survey":
        return survey.survey(**payload)
    if order.action == "verify":
        return verify.verify(payload, Path(order.folder), beat)
    with contextlib.suppress(ImportError):
        importlib.import_module("polars")  # or the first checkpoint would pay for it; its threads rule out preloading
    report = burst.run_burst(payload, Path(order.folder), rank, beat)
    # In a real run, rank 0 has imported everything before it starts the others, which then do the same.
    return dataclasses.replace(report, startup=report.startup + importing * min(order.ranks, 2))


def _carry_out(order: Order, rank: int, owner: int) -> None:
    _emit(order, rank, pid=os.getpid())
    log = os.open(Path(order.folder) / "log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(log, stream)
    die_with(owner)
    sys.dont_write_bytecode = True
    sys.path.append(os.environ["YOLOTUNE_WORKDIR"])
    if method := os.environ.get("YOLOTUNE_START_METHOD"):
        multiprocessing.set_start_method(method, force=True)
    try:
        _emit(order, rank, result=_perform(order, rank))
    except InputError as error:
        _emit(order, rank, error=error.cause, fix=error.fix)
    except BaseException as error:
        traceback.print_exc()
        _emit(order, rank, error=f"{type(error).__name__}: {error}")
    sys.stdout.flush()
    sys.stderr.flush()
    threading.Event().wait()  # the supervisor ends us: leaving now would cut off the ranks that are still working


@functools.cache
def _preload() -> float:
    """Returns the seconds that it took, which a real run spends too."""
    start = time.perf_counter()
    for module in _PRELOAD:
        with contextlib.suppress(Exception):  # a child meets the same error, and reports it
            importlib.import_module(module)
    return time.perf_counter() - start


def _serve(owner: int) -> None:
    _preload()
    for line in sys.stdin:
        order = storage.load(Order, json.loads(line))
        ranks = {}
        for rank in range(order.ranks):
            if (pid := os.fork()) == 0:
                try:
                    os.setsid()
                    _carry_out(order, rank, owner)
                finally:
                    os._exit(1)
            ranks[pid] = rank
        while ranks:
            pid, status = os.wait()
            with contextlib.suppress(OSError):
                _emit(order, ranks.pop(pid), exit=os.waitstatus_to_exitcode(status))
    os._exit(0)


def main() -> None:
    owner, *rank = map(int, sys.argv[1:])
    sys.addaudithook(_refuse_network)
    if rank:
        _carry_out(storage.load(Order, json.loads(sys.stdin.readline())), rank[0], owner)
    else:
        _serve(owner)


if __name__ == "__main__":
    main()

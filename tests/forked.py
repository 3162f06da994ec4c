"""Runs a program in a process of its own that has torch already, which saves most of a short training's time."""

import contextlib
import multiprocessing
import os
import runpy
import sys
from dataclasses import dataclass

import psutil

_SERVER = multiprocessing.get_context("forkserver")
_SERVER.set_forkserver_preload(["tests.preloaded"])


@dataclass
class Ended:
    code: int
    output: str

    @property
    def said(self):
        return [line.partition("yolotune: ")[2] for line in self.output.splitlines() if "yolotune: " in line]


def _enter(folder, environ, log, main, *args):
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environ)
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
    multiprocessing.set_start_method("fork", force=True)
    main(*args)


def _python(script, *words):
    sys.argv[:], sys.path[0] = [script, *words], os.getcwd()
    runpy.run_path(script, run_name="__main__")


def _yolotune(first, *words):
    from yolotune.cli.app import main

    first()
    sys.argv[:] = ["yolotune", *words]
    sys.path.insert(0, "/nowhere")  # where the console script's folder stands
    main()


def _run(folder, env, code, *call):
    (log := folder.with_suffix(".log")).write_text("")
    environ = {"OMP_NUM_THREADS": "1"} | os.environ | (env or {})
    process = _SERVER.Process(target=_enter, args=(folder, environ, log, *call))
    process.start()
    process.join(180)
    process.kill()
    ended = Ended(process.exitcode, log.read_text(errors="replace"))
    assert code in {None, ended.code}, ended.output[-4000:]
    return ended


@contextlib.contextmanager
def running(folder, *call):
    """Yields the PID of a process that is ended afterwards."""
    (log := folder / "running.log").touch()
    (process := _SERVER.Process(target=_enter, args=(folder, dict(os.environ), log, *call))).start()
    try:
        yield process.pid
    finally:
        for each in [psutil.Process(process.pid), *psutil.Process(process.pid).children()]:
            each.kill()


def python(folder, *words, code=0):
    return _run(folder, None, code, _python, *words)


def yolotune(folder, *words, code=0, env=None, first=dict):
    """`first` is called in that process."""
    return _run(folder, env, code, _yolotune, first, *map(str, words))

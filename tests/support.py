import contextlib
import hashlib
import os
import socket
import subprocess
import sys
import time
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import psutil
import pytest
import yaml

from benchmarks.synthetic import Synthetic
from yolotune.domain.job import Context, Dataset, Job
from yolotune.domain.machine import Cpu, Gpu, Machine, Memory, Shm, Software, Storage
from yolotune.domain.options import Options
from yolotune.domain.result import Result
from yolotune.domain.units import GIB
from yolotune.inputs.resolve import resolve as resolve_plan
from yolotune.store.plans import read_stored
from yolotune.tuning.search.stages import Search

ROOT = Path(__file__).parents[1]
TINY = str(ROOT / "benchmarks" / "tiny.yaml")
QUICK = str(ROOT / "tests" / "data" / "quick.yaml")
YOLOTUNE = [sys.executable, "-m", "yolotune"]


def needs_model(name):
    if name.startswith("yolo26") and version("ultralytics").startswith("8.3."):
        pytest.skip("this release has no YOLO26")


def tree(folder):
    """Every file's name and content."""
    paths = sorted(Path(folder).rglob("*"))
    return {str(p.relative_to(folder)): p.is_file() and hashlib.sha256(p.read_bytes()).hexdigest() for p in paths}


def run(*words, cwd, prefix=(), env=None, code=0):
    command = [*prefix, *YOLOTUNE, *map(str, words)]
    done = subprocess.run(command, cwd=cwd, env=os.environ | (env or {}), capture_output=True, text=True, timeout=600)
    assert done.returncode == code, done.stdout[-3000:] + done.stderr[-3000:]
    assert "Traceback" not in done.stderr
    return done


def quick_sweep(data, *more):
    return ["sweep", data, "--model", TINY, "--imgsz", "64", "--device", "cpu", "--preset", QUICK, "--json", *more]


def mounted(*mounts):
    """A command prefix that runs the rest with these `mount` commands applied, in a namespace of its own."""
    try:
        allowed = subprocess.run(["unshare", "-Urm", "mount", "-t", "tmpfs", "none", "/dev/shm"], capture_output=True)
    except FileNotFoundError:
        allowed = None
    if not allowed or allowed.returncode:
        pytest.skip("this needs a mount namespace, and `unshare -Urm` is not allowed here")
    return ["unshare", "-Urm", "sh", "-ec", "; ".join([*(f"mount {m}" for m in mounts), 'exec "$@"']), "sh"]


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.05)
    return value


def marked(token):
    """The live processes that inherited TEST_MARK=token."""
    processes = psutil.process_iter(["environ", "status"])
    return [
        p for p in processes if (p.info["environ"] or {}).get("TEST_MARK") == token and p.info["status"] != "zombie"
    ]


def card(index=0, **changes):
    return replace(
        Gpu(index, f"GPU-{index}", "NVIDIA RTX 4500 Ada", 24 * GIB, 24 * GIB, (8, 9), other_processes=0), **changes
    )


def healthy(**changes):
    """A sound GPU workstation. `machine__cpu__usable=2` changes one nested field."""
    machine = Machine(
        Cpu(16, 16, physical=8, affinity=tuple(range(16)), numa={0: tuple(range(16))}, bf16=False),
        Memory(64 * GIB, 60 * GIB, 60 * GIB),
        Shm(32 * GIB, 32 * GIB),
        (card(),),
        "NVML",
        libc="glibc",
        open_files=1024,
        driver="580.65",
        driver_cuda=(13, 0),
    )
    software = Software(
        "3.11",
        "/env/bin/python",
        "/env",
        "/env",
        "2.9.1",
        "0.24.1",
        "8.4.190",
        "13.0",
        True,
        {},
        ("bf16", "channels_last", "separate_pixels"),
    )
    disk = Storage("/data", "ext4", "local", "/", "/dev/sda1", 500 * GIB)
    context = Context(
        machine,
        Job("yolo11n.pt", "/data/data.yaml"),
        Dataset(20_000, 2_000, "/data", sampled=1024),
        2_600_000,
        software,
        disk,
        disk,
    )

    def changed(record, path, value):
        head, _, rest = path.partition("__")
        return replace(record, **{head: changed(getattr(record, head), rest, value) if rest else value})

    for path, value in changes.items():
        context = changed(context, path, value)
    return context


def swept(context, measure=None, **options):
    """The result of a search on a simulated machine."""
    options = Options(**options)
    outcome = Search(context, options, measure or Synthetic(1, context=context).measure).run()
    answers = {name: getattr(outcome, name) for name in ("trials", "baseline", "config", "plan", "knobs")}
    return Result(**vars(context), **answers, budget_seconds=options.budget)


def tiny(task, folder):
    """A network of four layers that can learn the generated shapes, with this task's head."""
    heads = {"segment": ("Segment", [8, 16]), "pose": ("Pose", ["kpt_shape"]), "obb": ("OBB", [1])}
    head, more = heads.get(task, ("Detect", []))
    layers = [[-1, 1, "Conv", [width, 3, 2]] for width in (8, 16, 16, 16)]
    model = {"nc": 3, "kpt_shape": [4, 3], "backbone": layers, "head": [[[2, 3], 1, head, ["nc", *more]]]}
    if task == "classify":
        model["head"] = [[-1, 1, "Classify", ["nc"]]]
    if task in {"semantic", "depth"}:
        model["head"] = [[[2, 3], 1, "SemanticSegment", ["nc"]] if task == "semantic" else [[1, 2, 3], 1, "Depth", [8]]]
    (file := Path(folder) / f"tiny-{task}.yaml").write_text(yaml.safe_dump(model))
    return str(file)


def read_plan(path):
    """The plan that the file runs when nothing overrides it."""
    return resolve_plan(read_stored(path), {}).plan


@contextlib.contextmanager
def torchrun_nodes(folder, *words):
    """Run yolotune on two nodes that meet on loopback, and yield their processes. What is left of them is killed."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    start = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1"]
    commands = (
        [*start, f"--master-port={port}", f"--node-rank={n}", "-m", "yolotune", *map(str, words)] for n in (0, 1)
    )
    nodes = [psutil.Popen(command, cwd=folder, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}) for command in commands]
    try:
        yield nodes
    finally:
        left = [each for node in nodes if node.poll() is None for each in (node, *node.children(recursive=True))]
        for process in left:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        for node in nodes:
            node.wait()


def finish_under_torchrun(folder, *words):
    with torchrun_nodes(folder, *words) as nodes:
        assert [node.wait(300) for node in nodes] == [0, 0]

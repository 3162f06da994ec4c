"""On a CUDA machine, offline and within ten minutes: `verify`, then real epochs with and without accelerations.

Each run's second epoch is timed, with its validation and checkpoint. Most runs share this process, so that CUDA starts
once. Compiling takes minutes, so those runs have processes of their own, which get through their first epoch meanwhile
and stand still whenever another is timed. Runs come in order of importance, and the clock would end the last ones.
Results go to benchmarks/grids/gpu as they come.
"""

import argparse
import contextlib
import gc
import itertools
import json
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil

import yolotune
from benchmarks import gpu, jobs, real
from benchmarks.operators import ALL
from yolotune.dataset.demo import generate
from yolotune.domain.settings import Settings
from yolotune.inputs.arguments import build_job
from yolotune.probe import nvml, probe_machine
from yolotune.probe.telemetry import Sampler
from yolotune.training.lifeline import exit_with_children

MODELS = ("yolo11n.yaml", "yolo26n.yaml", "yolo11m.yaml", "yolo11n-seg.yaml")
EVERY = (*ALL, "augment", "image_cache", "validation", "checkpoint")
PLAIN = {"plain": {}, "batch=-1": {"batch": -1}, "compile=True": {"compile": True}, "plain on 2 cores": {}}
OURS = {
    "graphs": {"accelerations": ALL, "cache": "ram"},
    "all": {},
    "all at batch 64": {"batch": 64},
    "all on 2 cores": {"workers": 2},
}
TARGETS = [
    ("graphs", "plain", 3),
    ("all", "plain", 5),
    ("all at batch 64", "batch=-1", 1.5),
    ("all on 2 cores", "plain on 2 cores", 3),
]
BUSY, READY = 85, "Ready to be timed."


class Timed(BaseException):
    pass


@contextlib.contextmanager
def on_two_cores():
    """All of this process's threads, and so the workers that they start."""

    def hold(cores):
        for thread in psutil.Process().threads():
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(thread.id, cores)

    before = os.sched_getaffinity(0)
    hold(sorted(before)[:2])
    yield
    hold(before)


class Compiling:
    """A run with `compile=True`, which waits for its turn before the epoch that is timed."""

    def __init__(self, model):
        command = [sys.executable, "-m", "benchmarks.graphs", *sys.argv[1:], "--compile-only", model]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def tell(self, action):
        with contextlib.suppress(psutil.Error):
            getattr(root := psutil.Process(self.process.pid), action)()
            for child in root.children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    getattr(child, action)()

    def timed(self, others):
        """None if it has failed, which it then shows on standard error."""
        if not any(line.startswith(READY) for line in self.process.stdout):
            return None
        with standing_still(others):
            last = self.process.communicate("\n")[0].splitlines()[-1:]
        return None if self.process.returncode else json.loads(last[0])


@contextlib.contextmanager
def standing_still(runs):
    for run in runs:
        run.tell("suspend")
    try:
        yield
    finally:
        for run in runs:
            run.tell("resume")


@contextlib.contextmanager
def in_its_turn():
    print(f"\n{READY}", flush=True)
    sys.stdin.readline()
    yield


def second_epoch(model, train, gpus, alone):
    """Its seconds, and how busy the GPU was in it. It runs inside the context manager `alone`."""
    from ultralytics import YOLO

    from yolotune.training.compat import loaders

    def note(trainer):
        if len(starts) == 1:
            after.enter_context(alone)
        starts.append(time.time())
        if len(starts) == 3:
            for loader in loaders.of(trainer):
                loaders.close(loader)
            raise Timed

    def sample():
        while not ended.wait(0.1):
            sampler.sample()

    network, starts, ended = YOLO(model), [], threading.Event()
    network.add_callback("on_train_epoch_start", note)
    with nvml.session(), contextlib.suppress(Timed), contextlib.ExitStack() as after:
        sampler = Sampler(gpus)
        (sampling := threading.Thread(target=sample)).start()
        after.callback(sampling.join)
        after.callback(ended.set)
        train(network)
    seen = sampler.during(*starts[1:])
    return starts[2] - starts[1], seen and seen.utilisation


def parse():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--coco", type=Path, help="a folder with coco128; without it, images are generated")
    parser.add_argument("--work", type=Path, default=Path("runs/benchmarks"))
    parser.add_argument("--device", default="0", help="cpu checks this script without a GPU")
    parser.add_argument("--images", type=int, default=4096, help="for the first model; the others get a quarter")
    parser.add_argument("--imgsz", type=int, default=640)
    parser.add_argument("--models", nargs="+", default=MODELS, help="the first is held against the targets")
    parser.add_argument("--compile-only", help=argparse.SUPPRESS)
    parser.add_argument("--minutes", type=float, default=9.7)
    return parser.parse_args()


def main():
    given, machine = parse(), probe_machine()
    if not machine.gpus and given.device != "cpu":
        print("Skipped: there is no CUDA GPU.")
        return
    work, epochs, headline, compiling = given.work.absolute(), {}, given.models[0], {}
    os.environ.update(real.environment(work), YOLO_VERBOSE="false")
    record = (
        jobs.HERE / "grids" / f"{gpu.record_name(machine)}-graphs" if machine.gpus else work / "graphs"
    ).with_suffix(".json")
    clock = threading.Timer(60 * given.minutes, lambda: (print("The time is up.", flush=True), exit_with_children(0)))
    clock.daemon = True
    clock.start()
    amp, busy = "fp16" if given.device != "cpu" else "off", {}
    settings = Settings(min(16, machine.cpu.usable), 16, device=given.device, amp=amp, accelerations=EVERY)

    def job_of(model, name):
        count = given.images // (1 if model == headline and "2 cores" not in name else 4)
        task = "segment" if "-seg" in model else "detect"
        if given.coco and task == "detect":
            data = jobs.repeated_coco(given.coco, work, count)
        else:
            data = generate(work / f"graphs-{task}-{count}", task, count, max(2, count // 16), given.imgsz)
        return build_job(data, {"model": model, "imgsz": given.imgsz, "device": given.device})

    def plan_of(model, name):
        return real.write_plan(work / "graphs.plan.yaml", job_of(model, name), settings.but(**OURS[name]))[-1]

    def measure(model, name, alone):
        def train(network):
            if name in OURS:
                return yolotune.train(plan_of(model, name), network, **args)
            return network.train(data=job.data, imgsz=job.imgsz, device=job.device, **args, **PLAIN[name])

        args, job = {"project": str(work / "runs" / str(os.getpid())), "plots": False}, job_of(model, name)
        with on_two_cores() if "2 cores" in name else contextlib.nullcontext():
            return second_epoch(model, train, [g for g in machine.gpus if str(g.index) == given.device], alone)

    def note(model, name, seconds, share):
        epochs.setdefault(model, {})[name], busy.setdefault(model, {})[name] = seconds, share
        print(f"{model}, {name}: {seconds:.2f} s an epoch", *[f"({share}% busy)"] * (share is not None), flush=True)
        record.write_text(json.dumps({"machine": machine.label, "epoch_seconds": epochs, "busy_percent": busy}))

    def run(model, name):
        note(model, name, *measure(model, name, standing_still(list(compiling.values()))))
        gc.collect()

    if given.compile_only:
        print(f"\n{json.dumps(measure(given.compile_only, 'compile=True', in_its_turn()))}")
        return
    for model in given.models:
        job_of(model, "compile=True")  # or several processes would write one dataset
    compiling |= {model: Compiling(model) for model in given.models}
    checks = yolotune.verify(plan_of(headline, "all")).checks
    print("verify:", ", ".join(f"{check.name} {check.status} {check.reason}".strip() for check in checks), flush=True)
    for ours, plain, target in TARGETS:
        for name in (name for name in (plain, ours) if name not in epochs.get(headline, {})):
            run(headline, name)
        ratio = epochs[headline][plain] / epochs[headline][ours]
        print(f"{ours} is {ratio:.2f}× {plain}: the target of {target}× is {'met' if ratio >= target else 'missed'}.")
    if (share := busy[headline]["all"]) is not None:
        print(f"The target of {BUSY}% busy is {'met' if share >= BUSY else 'missed'}.", flush=True)
    for names in (("plain", "all"), ("batch=-1",)):
        for model, name in itertools.product(given.models, names):
            if name not in epochs.get(model, {}):
                run(model, name)
    for model in given.models:
        if timed := compiling.pop(model).timed(list(compiling.values())):
            note(model, "compile=True", *timed)
        else:
            print(f"{model}, compile=True: it failed.")
    sys.exit(0 if all(check.passed for check in checks) else 1)


if __name__ == "__main__":
    main()

"""`python -m tests.read_back VALUES` runs a trial with all these knobs, and one without the code that applies them.

Each leaves what it read back in a JSON file. The second still asks for every value.
"""

import json
import multiprocessing
import os
import sys
from pathlib import Path

import torch

from tests import planted
from tests.support import TINY
from yolotune import knobs
from yolotune.dataset.demo import generate
from yolotune.dataset.staging.stage import stage_sample
from yolotune.domain import records
from yolotune.domain.protocol import TrialSpec
from yolotune.domain.settings import Settings
from yolotune.domain.trial import Request
from yolotune.inputs.arguments import build_job
from yolotune.training import ranks
from yolotune.training.accelerations import Accelerator, bf16, channels_last
from yolotune.training.appliers import Applier, loader
from yolotune.training.lifeline import exit_with_children
from yolotune.training.trainer import load_class
from yolotune.training.trial import short_run, timed


def remove_the_code():
    for kind in (load_class(knob.code) for knob in knobs.KNOBS):
        for name in vars(kind).keys() & set(dir(Applier)) - {"read_back", "always"}:
            if callable(getattr(kind, name)) and not name.startswith("_"):
                delattr(kind, name)
    bf16.Bf16.forward, channels_last.ChannelsLast.install = Accelerator.forward, Accelerator.install
    del knobs.ACCELERATIONS["Harmless"]
    knobs.ARGUMENTS.clear()
    ranks.Group.local = lambda *args: None
    short_run.gpus.claimed = lambda device, claimed=short_run.gpus.claimed: claimed("cpu")
    # The queues' knobs can show only where there are workers, so these come from elsewhere.
    loader.Cache.created = lambda self, trainer: setattr(trainer.args, "workers", 2)


def rank(name, number, settings, data):
    if name == "removed":
        remove_the_code()
    cores = ((min(os.sched_getaffinity(0)),),) * 2
    spec = TrialSpec(
        Request(settings, False, window_seconds=0.01), build_job(data, {"model": TINY, "imgsz": 64}), 32, 8, cores=cores
    )
    (folder := Path(name).absolute()).mkdir(exist_ok=True)

    def exchange(report):
        if number == 0:
            Path(f"{name}.json").write_text(json.dumps(records.plain(report.effective)))
        exit_with_children(0)

    timed.run_trials(spec, folder, number, lambda: None, exchange)


if __name__ == "__main__":
    knobs.ACCELERATIONS |= planted.DECLARED
    torch.compile = lambda model, compiler=torch.compile, **options: compiler(model, disable=False, backend="eager")
    torch._dynamo.config.disable = True  # the wrapper is what is read back, and tracing would take a minute
    source, settings = (
        generate(Path("data").absolute(), train=32, val=8, width=96),
        records.load(Settings, json.loads(sys.argv[1])),
    )
    staged = stage_sample(build_job(source, {"model": TINY, "imgsz": 64}), "copy", 1).data
    runs = [
        ("whole", 0, settings, staged),
        ("whole", 1, settings, staged),
        ("removed", 0, settings.but(device="mps"), source),
    ]
    processes = [multiprocessing.get_context("fork").Process(target=rank, args=each) for each in runs]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    sys.exit(any(process.exitcode for process in processes))

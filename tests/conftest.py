import contextlib
import functools
import gc
import importlib
import json
import os
import signal
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest
import yaml
from hypothesis import settings
from hypothesis.internal.conjecture import providers

from benchmarks.real import environment, provide_amp_model
from tests import nullgpu
from tests.support import ROOT, TINY
from yolotune.api.start.prepare import prepare
from yolotune.cli.app import main
from yolotune.dataset.demo import generate
from yolotune.domain.options import Options
from yolotune.domain.trial import WARM, Request
from yolotune.inputs.arguments import build_job
from yolotune.knobs import is_stock
from yolotune.probe import probe_machine
from yolotune.store import packs
from yolotune.store.scratch import scratch_folder
from yolotune.tuning.measure.children import Children
from yolotune.tuning.measure.supervisor import Supervisor

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")
# Hypothesis also draws from the constants of whatever has been imported, so examples would depend on the tests' order.
if hasattr(providers, "_local_constants"):
    providers._get_local_constants = lambda: providers._local_constants


def pytest_configure(config):
    """Before any test imports Ultralytics, keep it away from the developer's own settings."""
    home = tempfile.TemporaryDirectory(prefix="yolotune-tests-")
    config.add_cleanup(home.cleanup)
    os.environ.update(environment(Path(home.name)))
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # two tests run at once, and spinning threads would starve both
    # Ours comes first, because some Ultralytics releases install a package named `tests`.
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (str(ROOT), os.environ.get("PYTHONPATH"))))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    no_gpu = pytest.mark.skipif(not probe_machine().gpus, reason="there is no GPU: use `python -m tests.nullgpu`")
    not_simulated = pytest.mark.skipif(not nullgpu.ACTIVE, reason="this needs the simulated GPU")
    for item in items:
        if item.get_closest_marker("simulated"):
            item.add_marker(pytest.mark.gpu)
            item.add_marker(not_simulated)
        if item.get_closest_marker("gpu"):
            item.add_marker(no_gpu)
        if (sampled := item.get_closest_marker("sampled")) and not any(
            word in item.callspec.id for word in sampled.args
        ):
            item.add_marker(pytest.mark.thorough)


def pytest_collection_finish():
    """Keep the libraries' objects out of the garbage collections that each training makes."""
    if "torch" in sys.modules:
        for name in ("torchvision", "torch._dynamo", "matplotlib.pyplot", "polars"):
            importlib.import_module(name)
        gc.collect()
        gc.freeze()


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("YOLOTUNE_CACHE", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path_factory.mktemp("data-home")))


@pytest.fixture(scope="session")
def amp_model(tmp_path_factory):
    provide_amp_model(tmp_path_factory.mktemp("amp"))


@pytest.fixture(autouse=True)
def on_the_gpu(request, own_cache, monkeypatch):
    """A `gpu` test trains on the first GPU, and fails if the simulated one has seen a race in any process."""
    if not request.node.get_closest_marker("gpu"):
        yield None
        return
    from tests import whole_runs

    request.getfixturevalue("amp_model")
    monkeypatch.setattr("ultralytics.engine.trainer.check_amp", lambda model: next(model.parameters()).is_cuda)
    monkeypatch.setitem(whole_runs.JOB, "device", "0")
    packs.home().mkdir(parents=True, exist_ok=True)  # where even a trial may write
    monkeypatch.setenv("NULLGPU_LOG", str(races := packs.home() / "races.log"))
    yield races
    assert not races.exists(), races.read_text()


@pytest.fixture
def two_gpus(monkeypatch):
    """For the processes that the test starts."""
    monkeypatch.setenv("NULLGPU_COUNT", "2")
    if len(probe_machine().gpus) < 2:
        pytest.skip("there is only one GPU")


@pytest.fixture
def witness_file(own_cache):
    """Where a trainer of a test may write in a trial, which keeps the user's code from changing any other file."""
    packs.home().mkdir(parents=True, exist_ok=True)
    return packs.home() / "seen.jsonl"


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    """The shared dataset for a task. Tests must not write in it."""
    return functools.cache(lambda task="detect": generate(tmp_path_factory.mktemp(task), task, 96, 24, 96))


@pytest.fixture
def own_data(tmp_path):
    return generate(tmp_path / "data", "detect", 32, 8, 96)


@dataclass
class Printed:
    code: int
    out: str
    err: str


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    """The command line, in this process and in an empty folder."""
    (tmp_path / "cwd").mkdir()
    monkeypatch.chdir(tmp_path / "cwd")

    def invoke(*words):
        monkeypatch.setattr(sys, "argv", ["yolotune", *map(str, words)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            main()
        return Printed(ended.value.code or 0, *capsys.readouterr())

    handler = signal.getsignal(signal.SIGTERM)
    yield invoke
    signal.signal(signal.SIGTERM, handler)


@pytest.fixture(scope="session")
def children():
    with scratch_folder() as scratch, contextlib.closing(Children(scratch)) as started:
        yield started


@pytest.fixture
def warm_trials(children, shapes, tmp_path_factory):
    """Starts on a job, and returns a function that runs one real trial of it, by default in a warm process."""
    supervisors = []

    def start(data=None, trainer=None, machine=None, options=None, **args):
        options = options or Options(window=0.1)
        job = build_job(data or shapes(), {"model": TINY, "imgsz": 64} | args, trainer and f"tests.faults:{trainer}")
        context, sample = prepare(job, machine or probe_machine())
        scratch = tmp_path_factory.mktemp("trial")
        supervisors.append(supervisor := Supervisor(context, sample, job.model, options, children, scratch, scratch))

        def measure(settings, stock=None, window=0.1, process=WARM, **request):
            stock = is_stock(context, settings) if stock is None else stock
            return supervisor.measure(Request(settings, stock, window_seconds=window, process=process, **request))

        return measure

    yield start
    for supervisor in supervisors:
        supervisor.close()


@pytest.fixture
def run_trial(warm_trials):
    """Runs one real trial in a process of its own."""

    def measure(settings, data=None, trainer=None, purpose="screen", stock=None, machine=None, options=None, **args):
        window = options.window if options else 0.1
        return warm_trials(data, trainer, machine, options, **args)(settings, stock, window, None, purpose=purpose)

    return measure


@pytest.fixture
def large(tmp_path):
    return generate(tmp_path / "source", train=12, val=4, width=333)


@pytest.fixture
def staging(cli, tmp_path):
    def invoke(data, *more):
        printed = cli("stage", data, "--imgsz", "64", "--out", tmp_path / "staged", "--json", *more)
        assert printed.code == 0, printed.err
        return json.loads(printed.out)

    return invoke


@pytest.fixture
def plan(tmp_path, own_data, on_the_gpu):
    def write(trainer=None, train=None, file="plan.yaml", **settings):
        args = {
            "model": TINY,
            "data": str(own_data),
            "imgsz": 64,
            "epochs": 2,
            "batch": 16,
            "device": "0" if on_the_gpu else "cpu",
        }
        settings = {"device": "0"} | settings if on_the_gpu else settings
        args |= {"project": str(tmp_path / "runs"), "name": "a", "plots": False, "source": str(tmp_path / "seen.jsonl")}
        content = {
            "schema": 1,
            "train": args | (train or {}),
            "settings": settings,
            "trainer": trainer and f"tests.faults:{trainer}",
        }
        (file := tmp_path / file).write_text(yaml.safe_dump(content))
        return file

    return write


@pytest.fixture(scope="session")
def trained_before(tmp_path_factory):
    """On older releases, a process's first training draws other random numbers than its later ones."""
    from tests.whole_runs import train

    train(TINY, data := generate(tmp_path_factory.mktemp("first"), "detect", 4, 4, 96), data.parent, epochs=1)

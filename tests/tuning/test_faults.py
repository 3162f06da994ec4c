"""Each failure is caused for real where a CPU can show it, and comes back as a cause, a remedy and a log."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from tests.support import mounted, quick_sweep, run, tree
from yolotune.dataset.demo import generate
from yolotune.domain.options import Options
from yolotune.domain.settings import Settings
from yolotune.domain.units import GIB
from yolotune.probe import probe_machine

pytestmark = pytest.mark.trainer


@pytest.mark.parametrize(
    ("trainer", "settings", "status"),
    [
        ("GpuOom", Settings(), "gpu_oom"),
        ("Allocator", Settings(), "host_oom"),
        ("KillsWorker", Settings(workers=1), "worker_killed"),
        ("Nan", Settings(), "bad_loss"),
        ("Infinite", Settings(), "bad_loss"),
        ("Zero", Settings(), "bad_loss"),
        ("SecondRankDies", Settings(ranks=2, threads=1), "crash"),
        ("GpuOom", Settings(batch=32, ranks=2, threads=1), "gpu_oom"),
    ],
)
def test_a_fault_is_named(run_trial, trainer, settings, status):
    trial = run_trial(settings, trainer=trainer)
    assert (trial.status, trial.images_per_second) == (status, None), trial.message
    assert trial.remedy and trial.message in Path(trial.log).read_text()


def test_a_stall_is_ended_and_a_slow_step_is_not(run_trial):
    assert run_trial(Settings(), trainer="Stalls", options=Options(stall=1, window=0.1)).status == "timeout"
    assert run_trial(Settings(), trainer="SlowStep", options=Options(stall=1, window=0.1)).status == "ok"


def test_the_memory_guard_ends_a_trial_before_the_limit(run_trial):
    machine = probe_machine()
    trial = run_trial(
        Settings(), trainer="Glutton", machine=replace(machine, memory=replace(machine.memory, available_bytes=2 * GIB))
    )
    assert trial.status == "host_oom" and "Ended at" in trial.message
    assert trial.peak_ram_bytes < 2 * GIB


def test_a_baseline_that_fails_is_explained_and_rescued(shapes, tmp_path):
    result = json.loads(run(*quick_sweep(shapes(), "--trainer", "tests.faults:GpuOom"), cwd=tmp_path).stdout)
    assert (result["baseline"]["status"], result["baseline"]["images_per_second"]) == ("gpu_oom", None)
    assert (result["config"]["verdict"], result["config"]["settings"]["batch"]) == ("rescued", 8)
    assert any("not safe" in note for note in result["notes"])


def test_a_failed_stress_test_steps_down(tmp_path):
    data = generate(tmp_path / "data", train=400, val=8, width=64)
    for index in range(16):
        rows = (f"0 {0.1 + n % 12 / 15} {0.1 + n // 12 / 15} 0.2 0.2\n" for n in range(120))
        (data.parent / "labels" / "train" / f"{index:05}.txt").write_text("".join(rows))
    result = json.loads(run(*quick_sweep(data, "--trainer", "tests.faults:OomOnDenseLabels"), cwd=tmp_path).stdout)
    steps = [(t["purpose"], t["requested"]["batch"], t["status"]) for t in result["trials"]]
    assert steps == [("screen", 16, "ok"), ("soak", 16, "gpu_oom"), ("screen", 8, "ok"), ("soak", 8, "ok")]
    assert result["plan"]["settings"]["batch"] == 8 and result["plan"]["soaked"]


def test_when_nothing_runs_there_is_no_config_and_the_dataset_is_unchanged(own_data, tmp_path):
    before = tree(own_data.parent)
    done = run(*quick_sweep(own_data, "--trainer", "tests.faults:Nan", "--cache", "disk"), cwd=tmp_path, code=1)
    assert "bad_loss" in done.stderr and "Fix: Turn AMP off" in done.stderr
    assert json.loads(done.stdout)["config"] is None and not list(tmp_path.glob("*.yaml"))
    assert tree(own_data.parent) == before


def lone_trials(data, prefix, tmp_path, *settings):
    """The statuses of trials that are run whatever the footprint model says of them."""
    command = [*prefix, sys.executable, "-m", "tests.lone_trials", data, *settings]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def test_shm_too_small_for_training_or_only_for_validation(shapes, tmp_path):
    """A training batch of 8 has 384 KiB, and five are in flight. One validation batch of 24 has 1.4 MiB."""
    small = mounted("-t tmpfs -o size=3m none /dev/shm")
    training, validation, neither = (
        "workers=2,batch=16",
        "workers=1,batch=8,val_workers=1,val_batch=24",
        "workers=1,batch=8,val_workers=0",
    )
    assert lone_trials(shapes(), small, tmp_path, training, validation, neither) == ["shm", "shm", "ok"]


def test_a_pin_that_only_the_plan_can_honour_and_that_fails_is_exit_1(shapes, tmp_path):
    done = run(
        *quick_sweep(shapes(), "--workers", "2"),
        cwd=tmp_path,
        prefix=mounted("-t tmpfs -o size=16k none /dev/shm"),
        code=1,
    )
    assert "shared memory" in done.stderr and "--shm-size" in done.stderr
    assert not list(tmp_path.glob("*.yaml"))


def test_a_low_open_file_limit(shapes, tmp_path):
    limited = ["sh", "-c", 'ulimit -n 24; exec "$@"', "sh"]
    assert lone_trials(shapes(), limited, tmp_path, "workers=4,batch=8", "workers=0,batch=8") == ["open_files", "ok"]


def test_a_full_disk(shapes, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    small = [*mounted(f"-t tmpfs -o size=900k none {scratch}"), "env", f"TMPDIR={scratch}"]
    assert lone_trials(shapes(), small, tmp_path, "cache=disk") == ["disk_full"]


def test_a_read_only_dataset(own_data, tmp_path):
    folder = own_data.parent
    read_only = mounted(f"--bind {folder} {folder}", f"-o remount,ro,bind {folder}")
    result = json.loads(run(*quick_sweep(own_data, "--cache", "none,disk"), cwd=tmp_path, prefix=read_only).stdout)
    assert not result["storage"]["writable"] and result["config"]["settings"]["cache"] == "none"

"""What Windows, macOS and Jetson do otherwise. Their answers are faked here; `on_windows.py` runs on Windows."""

import gc
import platform
import shutil
import sys
from collections import namedtuple
from pathlib import Path

import psutil
import pytest
import torch
from torch.utils.data import DataLoader

from tests.spawned import Meeting
from tests.support import healthy, swept
from yolotune.advice.doctor import examine
from yolotune.advice.recommend import estimated_rates
from yolotune.domain.result import Plan
from yolotune.domain.settings import Settings
from yolotune.domain.shell import Shell
from yolotune.domain.units import GIB
from yolotune.knobs.costs import priors
from yolotune.probe import probe_machine, windows_commit
from yolotune.report import verdict
from yolotune.report.export import FORMS, Export
from yolotune.training import ranks
from yolotune.training.appliers.spawn import parallel_start_context
from yolotune.training.trial import peaks
from yolotune.tuning.measure import causes, children
from yolotune.tuning.predict import footprint

WINDOWS = {"machine__system": "Windows", "machine__libc": None}
MAC = {"machine__gpus": (), "machine__system": "Darwin", "machine__arch": "arm64"}


@pytest.mark.parametrize(
    ("word", "typed"),
    [
        (r"cfg=C:\runs\a.yaml", r"cfg=C:\runs\a.yaml"),
        (r"C:\my data\it's.yaml", r'''"C:\my data\it's.yaml"'''),
        ("a&b", '"a&b"'),
        ("C:\\my data\\", '"C:\\my data\\\\"'),
        ('say "x"', '"say ""x"""'),
        ("%PATH%", '""%"PATH"%""'),
    ],
)
def test_words_for_cmd(word, typed):
    assert Shell("Windows").command([word]) == typed


def test_commands_printed_on_windows_have_no_posix_quotes_slashes_or_comments(monkeypatch):
    paths = {"job__data": r"C:\my data\d.yaml", "staging__path": r"C:\our cache", "storage__path": r"C:\my data"}
    context = healthy(**WINDOWS, **paths, dataset__long_side=4000, dataset__npy_files=9, dataset__max_labels=999)
    fixes = [finding.fix for finding in examine(context)]
    assert any(r'stage "C:\my data\d.yaml"' in fix and r'--out "C:\our cache' + "\\" in fix for fix in fixes)
    assert not [fix for fix in fixes if "'" in fix or "#" in fix or "cache/" in fix] and len(fixes) > 2
    result = swept(healthy(**WINDOWS), max_pairs=0, budget=60)
    commands = [file.command for file in verdict.of(result, Path("my a.yaml")).files]
    assert commands == ['yolo train "cfg=my a.yaml"', 'yolotune train "my a.plan.yaml"']
    monkeypatch.setattr(platform, "system", lambda: "Windows")
    exported = FORMS["yolo"](Export(Plan({"data": "my d.yaml"}, trainer="mine:Trainer"), None))
    assert exported.startswith("rem ") and exported.endswith('yolo train "data=my d.yaml"')


@pytest.mark.parametrize(
    ("log", "error"), [("\x1b[34mtrain:\x1b[0m Bus error\r\n", None), ("", "E: \x1b[34mtrain:\x1b[0m x")]
)
def test_a_failures_message_has_no_colour_codes(log, error):
    message = causes.of_failure(log, error, 1, None)[1]
    assert "train: " in message and "\x1b" not in message and "\r" not in message


@pytest.mark.trainer
def test_spawned_workers_start_side_by_side(tmp_path):
    """Each waits for the others as it unpickles its dataset, which started in a row they would do for ever."""
    loader = DataLoader(
        Meeting(tmp_path, 2), batch_size=2, num_workers=2, multiprocessing_context=parallel_start_context("spawn")
    )
    assert [batch.tolist() for batch in loader] == [[0, 1], [2, 3]]


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # torch's, for any half-built iterator
def test_a_dataset_that_cannot_be_pickled_fails_as_it_would_without_us():
    loader = DataLoader([lambda: 0], num_workers=1, multiprocessing_context=parallel_start_context("spawn"))
    with pytest.raises(AttributeError, match="local object"):
        next(iter(loader))
    gc.collect()


def test_spawned_workers_are_priced_in_the_job():
    spawning, eight = healthy(**WINDOWS, software__import_seconds=5.0), Settings(workers=8, device="0")
    assert priors.worker_start_seconds(spawning, eight, in_parallel=False) == 5 * (8 + 8 + 16)
    assert priors.worker_start_seconds(spawning, eight, in_parallel=True) == 5 * 3
    seconds = [estimated_rates(context, eight).job_seconds(eight) for context in (spawning, healthy())]
    assert seconds[0] - seconds[1] == pytest.approx(160)
    assert healthy(software__start_method="forkserver").spawns_workers


@pytest.mark.parametrize(("features", "copies"), [(("shares_ram_cache",), 1), ((), 9)])
def test_a_ram_cache_counts_once_where_the_release_shares_it(features, copies):
    def ram(images):
        context = healthy(**WINDOWS, software__features=features, dataset__train_images=images)
        return footprint.project(context, Settings(workers=8, cache="ram", device="0")).ram_bytes

    assert (ram(4000) - ram(3000)) / (1000 * 640 * 480 * 3) == pytest.approx(copies, rel=0.02)


@pytest.mark.parametrize(
    ("entries", "free", "largest"),
    [
        (["?:\\pagefile.sys"], 400, 48),
        (["C:\\pagefile.sys 0 0"], 10, 12),
        (["C:\\pagefile.sys 1024 8192", "D:\\pagefile.sys 1024 1024"], 400, 9),
        ([""], 400, 2),
    ],
)
def test_page_files_grow(monkeypatch, entries, free, largest):
    monkeypatch.setattr(shutil, "disk_usage", lambda drive: namedtuple("Disk", "total free")(500 * GIB, free * GIB))
    assert windows_commit.largest_page_files(entries, ram=16 * GIB, now=2 * GIB) == largest * GIB


def test_pythons_own_file_is_opened_only_on_linux(monkeypatch):
    monkeypatch.setattr(platform, "libc_ver", lambda: pytest.fail("the Store's Python cannot open itself"))
    monkeypatch.setattr(sys, "platform", "darwin")
    assert probe_machine().libc is None


def test_a_torch_without_distributed(monkeypatch):
    monkeypatch.setattr(torch.distributed, "is_available", lambda: False)
    monkeypatch.delattr(torch.distributed, "is_initialized")
    ranks.leave()
    assert (ranks.size(), ranks.slowest(2.0)) == (1, [2.0])


@pytest.mark.parametrize("error", [psutil.AccessDenied(), OSError(87, "Invalid parameter")])
def test_workers_count_where_their_own_memory_cannot_be_read(monkeypatch, error):
    def refuse(process):
        raise error

    monkeypatch.setattr(psutil.Process, "memory_full_info", refuse)
    reader, own = peaks.Peaks(Settings()), psutil.Process()
    assert reader.ram_bytes([own.pid]) - reader.ram_bytes([]) == pytest.approx(own.memory_info().rss, rel=0.1)
    assert reader.ram_bytes([2**22 + 1]) is None


def test_a_macs_gpu_has_a_limit():
    context = healthy(**MAC, machine__memory__total_bytes=16 * GIB)
    assert not footprint.misfit(context, Settings(device="mps"), 0.15)
    assert footprint.misfit(context, Settings(device="mps", batch=64), 0.15)[0] == "gpu_oom"


def test_torchs_shared_memory_manager_is_left_to_clean_up():
    sleep = [sys.executable, "-c", "import time; time.sleep(1)"]
    manager, worker = psutil.Popen([*sleep, "torch_shm_manager"]), psutil.Popen(sleep)
    children._end(worker.pid)
    children._end(manager.pid)
    assert (manager.wait(), worker.wait()) == (0, -9)

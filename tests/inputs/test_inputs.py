"""Options, arguments, presets and the journal."""

import contextlib
import subprocess
import sys
import threading
from dataclasses import replace
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from tests.support import healthy, wait_for
from yolotune.domain.errors import InputError
from yolotune.domain.options import Options
from yolotune.domain.settings import Settings
from yolotune.domain.trial import Request, Trial
from yolotune.domain.units import parse_duration, parse_size
from yolotune.inputs import installed, presets
from yolotune.inputs.arguments import build_job, parse_device, parse_pairs
from yolotune.probe.sysfs import cpu_list
from yolotune.store.journal import Journal, journal_key
from yolotune.store.scratch import device_locks


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--budget", "soon"], "not a positive duration"),
        (["--workers", "2,x"], "'x' is not a value of --workers"),
        (["--batch", "0"], "'0' is not a value of --batch"),
        (["--cache", "tape"], "none,ram,disk"),
        (["--headroom", "15"], "from 0 to 0.9"),
        (["--preset", "fast"], "no preset"),
        (["--model", "yolo99n.pt"], "nor one that Ultralytics knows"),
        (["--model", "yolo11q.pt"], "nor one that Ultralytics knows"),
        (["--device", "gpu"], "not a device"),
        (["--imgsz", "0"], "imgsz=0"),
        (["--out", "x.txt"], "does not end in .yaml"),
        (["--demo"], "brings its own dataset"),
        (["epoch=5"], "Did you mean epochs?"),
        (["lr0=fast"], "a number"),
        (["cache=rma"], "ram, disk or False"),
        (["use_dali=True"], "no DALI"),
        (["stray"], "not a key=value"),
        (["cfg=gone.yaml"], "Cannot read"),
        (["resume"], "cannot be tuned"),
    ],
)
def test_bad_input_is_exit_2_with_cause_and_fix(cli, shapes, words, cause):
    printed = cli("sweep", shapes(), *words)
    assert printed.code == 2 and cause in printed.err and "\nFix: " in printed.err and not list(Path().iterdir())


@pytest.mark.parametrize("name", ["yolotune.yaml", "yolotune.plan.yaml", "yolotune.json", "yolotune.html"])
def test_a_file_of_the_users_is_not_overwritten(cli, shapes, name):
    Path(name).write_text("mine")
    printed = cli("sweep", shapes())
    assert printed.code == 2 and "--force" in printed.err and Path(name).read_text() == "mine"


def test_our_own_file_is_overwritten_and_another_only_by_force(cli):
    assert [cli("recommend", "--out", "a.yaml").code for _ in range(2)] == [0, 0]
    Path("a.yaml").write_text("mine")
    assert [cli("recommend", "--out", "a.yaml", *force).code for force in ([], ["--force"])] == [2, 0]


def test_an_earlier_runs_args_yaml_sets_the_job_and_arguments_beat_it(tmp_path):
    earlier = installed.default_args() | {
        "model": "yolo11s.pt",
        "data": "d.yaml",
        "batch": 32,
        "epochs": 7,
        "lr0": "1e-3",
    }
    (file := tmp_path / "args.yaml").write_text(
        yaml.safe_dump(earlier | {"save_dir": "runs/old", "save_hybrid": False, "gone": None})
    )
    job = build_job(None, parse_pairs([f"cfg={file}", "epochs=9", "imgsz=[300,200]"]))
    assert (job.model, job.data, job.epochs, job.imgsz, job.args) == (
        "yolo11s.pt",
        "d.yaml",
        9,
        320,
        {"batch": 32, "lr0": 0.001},
    )


def test_presets(tmp_path):
    assert presets.load_preset("default") == Options()
    assert presets.load_preset("smoke").budget * 1.1 < 60 < presets.load_preset("thorough").budget
    (file := tmp_path / "p.yaml").write_text("budget: 2m\namp: [off, bf16]\nworkers: 2\nstaged: false\n")
    assert presets.load_preset(file) == Options(
        budget=120, candidates={"workers": (2,), "amp": ("off", "bf16"), "staged": (False,)}
    )
    for text, cause in (
        ("budgte: 1", "Did you mean budget"),
        ("headroom: 3", "from 0 to"),
        ("patience: x", "patience"),
        ("schema: 2", "version 2"),
    ):
        file.write_text(text)
        with pytest.raises(InputError, match=cause):
            presets.load_preset(file)


@given(st.integers(0, 9), st.integers(0, 99), st.integers(1, 999))
def test_durations_and_sizes(hours, minutes, number):
    assert parse_duration(f"{hours}h{minutes}m{number}s", "") == 3600 * hours + 60 * minutes + number
    assert parse_size(f"{number}M", "") * 1024 == parse_size(f"{number} GiB", "") == number << 30


@given(st.sets(st.integers(0, 300), min_size=1))
def test_lists_round_trip(numbers):
    text = ",".join(map(str, numbers))
    assert presets.parse_candidates("workers", text) == cpu_list(text) == tuple(numbers)
    assert parse_device(list(numbers)) == text


@given(st.text("019.,-=[]() msgh'\\é²x\n", max_size=12))
def test_parsers_refuse_only_with_an_input_error(text):
    def job(words):
        return build_job(None, parse_pairs(words))

    keyed = [
        lambda t, key=key: job([f"{key}={t}"])
        for key in ("batch", "imgsz", "device", "model", "task", "fraction", "lr0")
    ]
    for parse in (
        lambda t: parse_duration(t, ""),
        lambda t: parse_size(t, ""),
        lambda t: presets.parse_candidates("batch", t),
        *keyed,
    ):
        try:
            parse(text)
        except InputError as error:
            assert error.cause and error.fix


def test_the_journal_reuses_successes_past_a_torn_line(tmp_path):
    calls, path = [], tmp_path / "journal.jsonl"

    def measure(request):
        calls.append(request.settings.batch)
        return Trial(request.settings, "gpu_oom" if request.settings.batch == 64 else "ok", 1.0)

    def ask(*batches, fresh=False):
        journal = Journal(path, measure, fresh)
        return [journal.measure(Request(Settings(batch=b), True, limit_seconds=len(calls))).reused for b in batches]

    ask(8, 64, 16)
    path.write_bytes(path.read_bytes()[:-20])
    assert ask(8, 64, 16) == [True, False, False] and ask(8, 16) == [True, True] and ask(8, fresh=True) == [False]


def test_the_journal_key_follows_machine_versions_job_and_dataset():
    changes = [
        {"machine__cpu__usable": 4},
        {"software__torch": "9"},
        {"job__imgsz": 320},
        {"dataset__fingerprint": "x"},
        {},
    ]
    assert len({journal_key(healthy(**change)) for change in changes}) == 5
    assert journal_key(healthy(machine__memory=replace(healthy().machine.memory, available_bytes=1))) == journal_key(
        healthy()
    )


def test_a_second_sweep_of_a_device_waits(tmp_path):
    said, name = [], f"test-{tmp_path.name}"

    def second():
        with device_locks([name], said.append):
            said.append("timing")

    with device_locks([name], said.append):
        (thread := threading.Thread(target=second)).start()
        wait_for(lambda: said)
        assert len(said) == 1 and "Another sweep" in said[0]
    thread.join()
    assert said[1:] == ["timing"]
    with contextlib.suppress(OSError):
        Path(f"/tmp/yolotune-{name}.lock").unlink()


@pytest.mark.parametrize(
    ("words", "unwanted"),
    [(["--help"], {"yaml", "psutil", "torch"}), (["recommend", "DATA"], {"torch", "ultralytics", "numpy", "cv2"})],
)
def test_quick_commands_import_nothing_heavy(shapes, words, unwanted):
    command = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "yolotune",
        *(str(shapes()) if w == "DATA" else w for w in words),
    ]
    imported = {
        line.rpartition("| ")[2].strip()
        for line in subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    }
    assert "typer" in imported and not imported & unwanted


def test_the_function_sweep_survives_importing_its_module():
    import yolotune
    from yolotune.api.sweep import sweep

    assert yolotune.sweep is sweep

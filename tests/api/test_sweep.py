"""Whole sweeps through the command line: what they write, and what they leave alone."""

import http.server
import json
import os
import signal
import subprocess
import sys
import threading
import uuid
from pathlib import Path

import pytest
import yaml

from benchmarks import real
from tests.support import QUICK, TINY, YOLOTUNE, marked, quick_sweep, run, tree, wait_for
from yolotune.dataset.demo import generate
from yolotune.inputs import installed

pytestmark = pytest.mark.trainer
OUTPUTS = ["yolotune.html", "yolotune.json", "yolotune.plan.yaml", "yolotune.yaml"]


def test_a_sweep_writes_files_that_train(tmp_path):
    data, cwd = generate(tmp_path / "my 'data' $(x) é", train=32, val=8, width=96), tmp_path / "cwd"
    cwd.mkdir()
    before = tree(data.parent)
    done = run(*quick_sweep(data, "--workers", "1", "--cache", "none,ram,disk", "lr0=0.02", "--epochs", "2"), cwd=cwd)
    result = json.loads(done.stdout)
    assert sorted(os.listdir(cwd)) == OUTPUTS and tree(data.parent) == before
    assert result == json.loads((cwd / "yolotune.json").read_text())
    assert (result["schema"], result["dataset"]["train_images"], result["dataset"]["val_images"]) == (1, 32, 8)
    assert result["machine"]["cpu"]["usable"] >= 1 and isinstance(result["findings"], list)
    assert {trial["effective"]["cache"] for trial in result["trials"]} == {"none", "ram", "disk"}
    for name in ("config", "plan"):
        assert {"settings", "images_per_second", "epoch_seconds", "speedup", "interval", "verdict"} <= result[
            name
        ].keys()
        assert result[name]["soaked"]
    assert (result["config"]["settings"]["workers"], result["plan"]["settings"]["workers"]) == (0, 1)
    assert "\x1b" not in done.stderr and "yolotune train yolotune.plan.yaml" in done.stderr

    config = yaml.safe_load((cwd / "yolotune.yaml").read_text())
    assert config.keys() <= installed.default_args().keys() and (config["data"], config["lr0"]) == (str(data), 0.02)
    assert len(real.train([real.YOLO, "train", f"cfg={cwd / 'yolotune.yaml'}"], tmp_path, "config").rows) == 2
    planned = real.train([*YOLOTUNE, "train", cwd / "yolotune.plan.yaml", "imgsz=96"], tmp_path, "plan")
    assert len(planned.rows) == 2 and "Using 1 dataloader workers" in planned.output
    assert "imgsz was 64 and is 96" in planned.output


def test_two_ranks_are_swept_and_confirmed(shapes, tmp_path):
    (preset := tmp_path / "confirming.yaml").write_text(Path(QUICK).read_text().replace("max_pairs: 0", "max_pairs: 3"))
    plan = json.loads(run(*quick_sweep(shapes(), "--ranks", "2", "--preset", preset), cwd=tmp_path).stdout)["plan"]
    assert (plan["settings"]["ranks"], plan["settings"]["batch"], plan["pairs"] >= 2) == (2, 16, True)
    assert plan["interval"][0] < plan["speedup"] < plan["interval"][1]


def test_spawned_trials_and_workers_as_on_windows_and_macos(shapes, tmp_path):
    (preset := tmp_path / "one-pool.yaml").write_text(Path(QUICK).read_text() + "val_workers: 0\n")
    done = run(
        *quick_sweep(shapes(), "--workers", "1", "--preset", preset),
        cwd=tmp_path,
        env={"YOLOTUNE_START_METHOD": "spawn"},
    )
    result = json.loads(done.stdout)
    assert {trial["status"] for trial in result["trials"]} == {"ok"} and result["plan"]["settings"]["workers"] == 1


@pytest.mark.parametrize(
    ("number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGHUP, 129), (signal.SIGKILL, -9)]
)
def test_a_signal_leaves_no_process_and_the_same_command_resumes(own_data, tmp_path, witness_file, number, code):
    (scratch := tmp_path / "tmp").mkdir()
    (hold := witness_file).touch()
    env = {"TEST_MARK": (token := uuid.uuid4().hex), "TEST_HOLD": str(hold), "TMPDIR": str(scratch)}
    words = quick_sweep(own_data, "--workers", "1", "--cache", "disk", "--trainer", "tests.faults:Waits")
    before = tree(own_data.parent)
    sweep = subprocess.Popen(
        [*YOLOTUNE, *map(str, words)],
        cwd=tmp_path,
        env=os.environ | env,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),  # a background shell ignores it
    )
    wait_for(lambda: hold.read_text() or sweep.poll() is not None)
    assert len(marked(token)) >= 4  # the sweep, its host, the trainer and a worker
    sweep.send_signal(number)
    out, err = sweep.communicate(timeout=60)
    assert sweep.returncode == code and "Traceback" not in err
    wait_for(lambda: not marked(token), 10)
    assert tree(own_data.parent) == before and not list(tmp_path.glob("yolotune*"))
    assert bool(list(scratch.glob("yolotune-run-*"))) == (number == signal.SIGKILL)
    if number == signal.SIGINT:
        assert "Interrupted" in err and json.loads(out)["baseline"]["images_per_second"] > 0
    if number == signal.SIGKILL:
        hold.unlink()
        trials = json.loads(run(*words, cwd=tmp_path, env=env).stdout)["trials"]
        # On a busy machine the workers' trial times the loader alone, and the stress test is the one that was held.
        held = [trial["reused"] for trial in trials].index(False)
        assert held >= 2 and trials[held]["requested"]["workers"] == 1
        assert not list(scratch.glob("yolotune-run-*"))


@pytest.fixture
def proxy():
    """A proxy on loopback that refuses everything, and notes what was asked of it."""
    asked = []

    class Refuse(http.server.BaseHTTPRequestHandler):
        def do_CONNECT(self):
            asked.append(self.path)
            self.send_error(403)

        do_GET = do_POST = do_HEAD = do_CONNECT

        def log_message(self, *args):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Refuse) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        yield (
            {name: url for n in ("http_proxy", "https_proxy") for name in (n, n.upper())}
            | {"no_proxy": "", "NO_PROXY": ""},
            asked,
        )
        server.shutdown()


def test_no_network_no_tracker_and_no_change_to_settings(own_data, tmp_path, proxy):
    """Plain Ultralytics does all three under the same conditions, so the test would fail without the guards."""
    env, asked = proxy
    (tracker := tmp_path / "site" / "clearml").mkdir(parents=True)
    (tracker / "__init__.py").write_text(f"open({str(tmp_path / 'tracked')!r}, 'w').close()\nraise ImportError")
    (config := tmp_path / "config" / "Ultralytics").mkdir(parents=True)
    (config / "settings.json").write_text(settings := '{"settings_version": "old"}')
    env = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST")} | env
    env |= {"YOLO_CONFIG_DIR": str(config.parent), "PYTHONPATH": f"{tracker.parent}{os.pathsep}{env['PYTHONPATH']}"}

    def effects(*command):
        done = subprocess.run([*map(str, command)], cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return bool(asked), (tmp_path / "tracked").exists(), (config / "settings.json").read_text() != settings

    assert effects(*YOLOTUNE, *quick_sweep(own_data, "--trainer", "tests.faults:PhonesHome")) == (False, False, False)
    plain = [
        real.YOLO,
        "train",
        f"model={TINY}",
        f"data={own_data}",
        "imgsz=64",
        "epochs=1",
        "plots=False",
        f"project={tmp_path}",
    ]
    assert effects(*plain) == (True, True, True)


def test_a_download_script_runs_only_on_request_and_missing_weights_fall_back(tmp_path):
    source, target = generate(tmp_path / "source", train=16, val=4, width=64).parent, tmp_path / "fetched"
    script = (
        f"from ultralytics.utils import downloads; downloads.safe_download({str(source / 'data.yaml')!r}); "
        f"import shutil; shutil.copytree({str(source)!r}, {str(target)!r})"
    )
    spec = yaml.safe_load((source / "data.yaml").read_text()) | {"path": str(target), "download": script}
    (data := tmp_path / "remote.yaml").write_text(yaml.safe_dump(spec))
    assert "--download" in run(*quick_sweep(data), cwd=tmp_path, code=2).stderr and not target.exists()
    assert json.loads(run(*quick_sweep(data, "--download"), cwd=tmp_path).stdout)["dataset"]["train_images"] == 16

    code = (
        f"import yolotune; r = yolotune.sweep({str(data)!r}, model='yolov5nu.pt', imgsz=64, preset={QUICK!r}); "
        "print(r.job.model, *r.notes)"
    )
    printed = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, check=True
    ).stdout
    assert printed.startswith("yolov5nu.pt ") and "yolov5n.yaml, untrained" in printed

"""Scripts such as YOLOv5's `train.py`: a small one of our own, and the real ones where a variable names them."""

import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.support import QUICK, ROOT, run, tree
from yolotune.dataset.demo import generate

LISTED = "--workers", "0,1", "--batch", "8,16", "--cache", "none,ram"


def with_absolute_paths(data):
    spec = yaml.safe_load(data.read_text())
    data.write_text(yaml.safe_dump(spec | {split: str(data.parent / spec[split]) for split in ("train", "val")}))
    return data


@pytest.fixture
def data(own_data):
    return with_absolute_paths(own_data)


@pytest.fixture
def script(tmp_path):
    source = ROOT / "tests" / "scripts" / "standalone"
    return shutil.copytree(source, tmp_path / "my fork", ignore=shutil.ignore_patterns("__pycache__")) / "train.py"


def edit(script, old, new):
    text = script.read_text()
    assert old in text
    script.write_text(text.replace(old, new))


def sweep(data, script, *more):
    return "sweep", data, "--script", script, "--preset", QUICK, "--json", *more


def train(command, cwd, *more):
    subprocess.run([sys.executable, *command[1:], *more], cwd=cwd, check=True, timeout=600)


def test_a_sweep_measures_each_flag_leaves_no_trace_and_its_command_trains(data, script, tmp_path, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)  # a trial must have the threads that the script alone has
    (cwd := tmp_path / "cwd").mkdir()
    (script.parent / "clearml.py").write_text("raise SystemExit('a tracker was started')")
    threads = subprocess.check_output([sys.executable, "-c", "import torch; print(torch.get_num_threads())"], text=True)
    edit(
        script,
        "        with torch.no_grad():",
        f"        assert torch.get_num_threads() == {threads}        with torch.no_grad():",
    )
    before = tree(data.parent), tree(script.parent)
    own = "--name", "it's $(x)", "--img", "64", "--batch=16", "--dev", "cpu"
    with socket.create_server(("127.0.0.1", 0)) as server:
        env = {"FONT_PORT": str(server.getsockname()[1]), "PYTHONDONTWRITEBYTECODE": ""}
        done = run(*sweep(data, script, *LISTED[:-1], "none,ram,disk", "--", *own), cwd=cwd, env=env)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    assert (tree(data.parent), tree(script.parent)) == before
    assert sorted(os.listdir(cwd)) == ["yolotune.html", "yolotune.json", "yolotune.yaml"]

    result = json.loads(done.stdout)
    timed = [trial["effective"] for trial in result["trials"] if trial["status"] == "ok"]
    assert len(timed) == len(result["trials"]) and result["job"]["imgsz"] == 64
    assert (timed[0]["workers"], timed[0]["batch"], timed[0]["cache"]) == (1, 16, "none")  # as the user would run it
    for knob, values in {"workers": {0, 1}, "batch": {8, 16}, "cache": {"none", "ram", "disk"}}.items():
        assert {settings[knob] for settings in timed} == values
    assert any("no flag for" in row["reason"] for row in result["knobs"] if row["name"] == "amp")

    stored = yaml.safe_load((cwd / "yolotune.yaml").read_text())
    assert stored["command"] == result["command"] and "--workers" in done.stderr
    (script.parent / "clearml.py").unlink()
    train(result["command"], cwd, "--epochs", "2")
    folder, chosen = script.parent / "runs" / "it's $(x)", stored["settings"]
    used = yaml.safe_load((folder / "opt.yaml").read_text())
    assert (int(used["workers"]), int(used["batch_size"]), used["imgsz"]) == (chosen["workers"], chosen["batch"], "64")
    assert used["cache"].lower() == chosen["cache"] and len((folder / "results.csv").read_text().splitlines()) == 2

    page = (cwd / "yolotune.html").read_text()
    run("report", "yolotune.json", "--force", cwd=cwd)
    assert (cwd / "yolotune.html").read_text() == page


def test_a_fork_is_given_its_own_flags_and_told_what_this_numpy_lacks(data, script, tmp_path):
    edit(script, '"--cache", nargs="?", const="ram"', '"--cache-images", dest="cache", action="store_true"')
    edit(script, '"--workers",', '"--jobs", dest="workers",')
    edit(script.parent / "utils" / "loading.py", 'cache == "ram"', "cache")
    edit(script.parent / "utils" / "loading.py", "np.load(array)", "np.long_gone(array)")
    done = run(*sweep(data, script, "--workers", "0", "--cache", "ram", "--batch", "16"), cwd=tmp_path)
    assert "loading.py uses np.long_gone, which NumPy" in done.stderr
    assert json.loads(done.stdout)["command"][-5:] == ["--batch-size", "16", "--jobs", "0", "--cache-images"]


@pytest.mark.gpu
@pytest.mark.thorough
def test_two_gpus_give_a_command_for_torchs_launcher(data, script, tmp_path, two_gpus):
    done = run(*sweep(data, script, "--workers", "0", "--batch", "16", "--", "--device", "0,1"), cwd=tmp_path)
    result = json.loads(done.stdout)
    assert {trial["status"] for trial in result["trials"]} == {"ok"} and result["trials"][0]["effective"]["ranks"] == 2
    assert ("torch.distributed.run" in result["command"]) == (result["plan"]["settings"]["ranks"] == 2)


@pytest.mark.parametrize(
    "change, flags, cause, fix",
    [
        (("import torch\n", "import seaborne\n"), (), "needs seaborne", "pip install 'seaborne'"),
        (None, ("--amp",), "unrecognized arguments: --amp", "--help"),
        (None, ("--weights", "absent.pt"), "absent.pt are not at", "--weights ''"),
        (("train(options())", "options()"), (), "never built a torch DataLoader", "Name the script that trains"),
        (("train(options())", "pass"), (), "never parsed a --batch-size flag", "yolotune run"),
        (("    return folder\n", "    return opt.hyp\n"), (), "in train.py at line", "mend that first"),
    ],
    ids=["package", "flag", "weights", "no loader", "no parser", "crash"],
)
def test_what_keeps_it_from_training_is_named_before_any_trial(cli, data, script, change, flags, cause, fix):
    if change:
        edit(script, *change)
    done = cli("sweep", data, "--script", script, "--", *flags)
    said = " ".join(done.err.split())
    assert done.code == 2 and cause in said and fix in said and os.listdir() == []


@pytest.mark.parametrize(
    "words, cause",
    [
        (("--imgsz", "320"), "take the place of --imgsz"),
        (("--", "--data", "other.yaml"), "Two datasets are named"),
        (("--script", "absent.py"), "There is no script"),
    ],
)
def test_arguments_that_contradict_each_other_are_refused(cli, data, script, words, cause):
    done = cli("sweep", data, "--script", script, *words)
    assert done.code == 2 and cause in done.err


def test_paths_that_the_script_would_not_find_are_named(cli, own_data, script):
    done = cli("sweep", own_data, "--script", script)
    assert done.code == 2 and "my fork" in " ".join(done.err.split())


@pytest.mark.thorough
def test_advice_is_in_the_scripts_own_flags(cli, data, script, tmp_path):
    before = tree(data.parent), tree(script.parent)
    advice = json.loads(cli("recommend", data, "--script", script, "--json", "--", "--img", "64").out)
    assert advice["command"][:6] == ["python", str(script), "--data", str(data), "--img", "64"]
    found = json.loads(cli("doctor", data, "--script", script, "--json", "--", "--workers", "64").out)["findings"]
    fixes = " ".join(finding["fix"] for finding in found)
    assert "--workers" in fixes and "workers=" not in fixes and "yolo train" not in fixes
    for _ in range(2):
        staged = cli("stage", data, "--script", script, "--imgsz", "64", "--out", tmp_path / "staged")
        assert staged.code == 0 and "--data" in staged.out and "--imgsz 64" in " ".join(staged.out.split())
    assert (tree(data.parent), tree(script.parent)) == before
    train(["python", script, "--data", tmp_path / "staged" / "script.yaml", "--epochs", "1"], tmp_path)


def test_run_leaves_the_script_alone_and_names_the_sweep(data, script, tmp_path):
    done = run("run", script, "--data", data, "--epochs", "1", "--workers", "0", cwd=tmp_path)
    assert "--script" in done.stderr and (script.parent / "runs" / "exp" / "last.pt").exists()


def test_a_stored_file_is_not_taken_for_a_plan(cli):
    done = cli("train", ROOT / "tests" / "data" / "format-1" / "yolotune.script.yaml")
    assert done.code == 2 and "yolov5/train.py" in done.err and "`command`" in done.err


@pytest.mark.parametrize(
    "name, cfg",
    [
        ("yolov5/train.py", "yolov5/models/yolov5n.yaml"),
        ("yolov5/segment/train.py", "yolov5/models/segment/yolov5n-seg.yaml"),
        ("yolov9/train_dual.py", "yolov9/models/detect/yolov9-t.yaml"),
        ("yolov7/train.py", "yolov7/cfg/training/yolov7-tiny.yaml"),
    ],
)
def test_the_real_scripts(tmp_path, name, cfg):
    home = Path(os.environ.get("YOLOTUNE_TEST_CHECKOUTS", tmp_path))
    if not (home / name).exists():
        pytest.skip(f"YOLOTUNE_TEST_CHECKOUTS names no folder that holds {name}")
    data = with_absolute_paths(generate(tmp_path / "data", "segment", 64, 16, 160))
    data.write_text(yaml.safe_dump((spec := yaml.safe_load(data.read_text())) | {"nc": len(spec["names"])}))
    checkout = home / name.partition("/")[0]
    before = tree(data.parent), tree(checkout)
    hyp = min(checkout.glob("data/**/hyp.scratch*.yaml"))
    flags = "--weights", "", "--cfg", home / cfg, "--hyp", hyp, "--img", "64", "--device", "cpu"
    result = json.loads(run(*sweep(data, home / name, *LISTED, "--", *flags), cwd=tmp_path).stdout)
    assert {trial["status"] for trial in result["trials"]} == {"ok"} and (tree(data.parent), tree(checkout)) == before
    assert all(
        len({trial["effective"][knob] for trial in result["trials"]}) > 1 for knob in ("workers", "batch", "cache")
    )

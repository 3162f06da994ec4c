"""What `yolotune run`, `enable` and `train` without a file choose, say and keep."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from benchmarks.synthetic import Synthetic
from tests import forked
from tests.support import YOLOTUNE, healthy, tree
from tests.users import home, plan_with, tune_and_confirm, weights
from yolotune.api.run.given_plan import settings_from_plan
from yolotune.domain.options import Options
from yolotune.domain.settings import Settings
from yolotune.tuning.search.ledger import GRACE
from yolotune.tuning.search.stages import Search

trains = pytest.mark.trainer
JOB = ("data=data/data.yaml", "model=tiny.yaml", "imgsz=64", "epochs=1", "plots=False")
CALL = "data='data/data.yaml', imgsz=64, epochs=1, plots=False, project=os.path.abspath('runs')"


def args_of(folder, run="train"):
    return yaml.safe_load((folder / "runs" / run / "args.yaml").read_text())


def stored():
    return [json.loads(file.read_text()) for file in Path(os.environ["YOLOTUNE_CACHE"]).glob("plans/*/yolotune.json")]


def script(folder, *lines):
    (folder / "train.py").write_text("\n".join(("import os", "from ultralytics import YOLO", *lines)))
    return "train.py"


@trains
def test_a_script_is_tuned_once_and_only_the_real_run_shows(tmp_path):
    folder = home(tmp_path / "user", "habits.py")
    (folder / "main.py").write_text("import habits")
    first = forked.yolotune(folder, "run", "--budget", "9m", "--allow", "settings", "main.py", first=tune_and_confirm)
    (result,) = stored()
    assert {trial["status"] for trial in result["trials"]} == {"ok"} and result["job"]["own_dataset"]
    assert (folder / "said.txt").read_text().split("\n") == ["before", "epoch 0", "epoch 1", "after", ""]
    assert os.listdir(folder / "runs") == ["train"] and args_of(folder)["batch"] == 8
    assert any(line.startswith("Changed: batch=8 (was 16)") for line in first.said) and len(first.said) < 8

    again = forked.yolotune(folder, "run", "--allow", "settings", "habits.py")
    assert again.said[0].startswith("Using what was timed") and stored() == [result]
    pin = next(line for line in again.said if line.startswith("To pin")).partition(": yolotune ")[2]
    (file := folder / "habits.py").write_text(file.read_text().replace("x / 2", "x / 3").replace("=2,", "=1,"))
    assert (
        forked.yolotune(folder, "run", "--allow", "settings", "habits.py")
        .said[0]
        .startswith("Not tuned: the job takes an estimated")
    )
    forked.yolotune(folder, *shlex.split(pin))
    last = args_of(folder, max(os.listdir(folder / "runs")))
    assert (last["batch"], last["epochs"]) == (8, 1)


@trains
def test_trials_read_a_dataset_in_the_scripts_own_way_and_change_nothing_in_it(tmp_path):
    folder = home(tmp_path / "user", "own_labels.py")
    before = tree(folder / "json")
    forked.yolotune(folder, "run", "--budget", "9m", "own_labels.py", first=tune_and_confirm)
    assert {trial["status"] for trial in stored()[0]["trials"]} == {"ok"}
    assert (folder / "said.txt").read_text() == "read\n" * 2
    (folder / "json" / "reads.log").unlink()
    assert tree(folder / "json") == before


@trains
def test_without_a_file_train_tunes_the_ultralytics_of_this_folder(tmp_path):
    folder = home(tmp_path / "user", "in_a_fork.py")
    words = ("train", *JOB, "model=halved.yaml", f"project={folder / 'runs'}", "--allow", "settings")
    first = forked.yolotune(folder, *words, "--budget", "9m", first=tune_and_confirm)
    assert first.said[0].startswith("Using the Ultralytics in this folder")
    assert {trial["status"] for trial in stored()[0]["trials"]} == {"ok"} and args_of(folder)["batch"] == 8
    assert forked.yolotune(folder, *words, "lr0=0.02", "name=b").said[1].startswith("Using what was timed")
    assert args_of(folder, "b")["batch"] == 8


@trains
def test_code_that_cannot_reach_a_trial_trains_with_what_is_checked_in_place(tmp_path):
    folder = home(tmp_path / "user")
    lines = (
        "import threading, yolotune; yolotune.enable(budget='9m'); LOCK = threading.Lock()",
        "from ultralytics.models.yolo.detect import DetectionTrainer",
        "class Locked(DetectionTrainer):\n    def validate(self):\n        with LOCK: return super().validate()",
        f"YOLO('tiny.yaml').train(trainer=Locked, {CALL})",
    )
    said = forked.python(folder, script(folder, *lines)).said
    assert said[1].startswith("Not tuned: A part of the job cannot be passed") and "lock" in said[1]
    assert "validation ran for 1" in said[-1] and weights(folder) and not stored()


@trains
def test_a_resumed_run_keeps_the_batch_that_was_chosen_for_it(tmp_path):
    folder = home(tmp_path / "user", "interrupted.py")
    forked.yolotune(folder, "run", "--plan", plan_with(folder, batch=8), "interrupted.py")
    assert (folder / "said.txt").read_text() == "batch 8, from epoch 1"


@trains
def test_a_wrong_argument_gets_ultralytics_own_error(tmp_path):
    folder = home(tmp_path / "user")
    ended = forked.yolotune(folder, "run", script(folder, f"YOLO('tiny.yaml').train({CALL}, mosiac=0)"), code=1)
    assert ended.said[0].startswith("Training as written") and "SyntaxError" in ended.output


@pytest.mark.parametrize(
    "text",
    ["raise ValueError('mine')", "import sys; sys.exit('why')", "def broken(:", "raise OSError(28, 'full')", "input()"],
)
def test_a_script_fails_as_it_does_under_python(text, tmp_path):
    (file := tmp_path / "train.py").write_text(f"print(__name__, __file__)\n{text}\n")
    plain, ours = (
        subprocess.run([*start, file], input="", capture_output=True, text=True)
        for start in ([sys.executable], [*YOLOTUNE, "run"])
    )
    assert (ours.returncode, ours.stdout, ours.stderr) == (plain.returncode, plain.stdout, plain.stderr)


@pytest.mark.parametrize(
    "words, cause",
    [
        (("run", "missing.py"), "There is no script"),
        (("run", "a.ipynb"), "is a notebook"),
        (("run", "--plan", "missing.yaml", "a.py"), "missing.yaml"),
        (("run", "--budget", "soon", "a.py"), "--budget"),
        (("run", "--plan", "a.py", "--fresh", "a.py"), "not tuned again"),
        (("train",), "No dataset"),
        (("train", "data=a.py", "mosiac=0"), "Did you mean mosaic"),
        (("train", "data=a.py", "--stage-dir", "here"), "nothing is staged"),
        (("train", "resume"), "no checkpoint"),
    ],
)
def test_bad_input_is_refused_before_the_script_starts(cli, words, cause):
    for name in ("a.py", "a.ipynb"):
        Path(name).write_text("open('ran', 'w')")
    printed = cli(*words)
    assert printed.code == 2 and cause in printed.err and not Path("ran").exists()


@pytest.mark.parametrize(
    "text, values",
    [
        ("", {}),
        ("schema: 1\nsettings: {}", {}),
        ("schema: 1\ntrain: {epochs: 9}\nsettings: {threads: 2}", {"threads": 2}),
        ("schema: 1\nsettings: {accelerations: [channels_last]}", {"channels_last": True}),
        ("epochs: 9\nbatch: 64\nworkers: 8\ncache: ram", {"batch": 64, "cache": "ram"}),
    ],
)
def test_a_file_pins_only_the_settings_that_it_spells_out(text, values, tmp_path):
    (file := tmp_path / "plan.yaml").write_text(text)
    assert settings_from_plan(file, Settings(batch=4), print)[1] == values


def test_tuning_keeps_to_its_share_of_the_job_as_the_first_trial_projects_it():
    context = healthy(job__epochs=20)
    measure = Synthetic(1, context=context).measure
    free, capped = (Search(context, Options(), measure, share=share).run() for share in (None, 0.02))
    spent = [sum(trial.wall_seconds for trial in outcome.trials) for outcome in (free, capped)]
    assert spent[1] <= GRACE * 0.02 * capped.trials[0].job_seconds(20) < spent[0]

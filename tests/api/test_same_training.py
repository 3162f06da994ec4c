"""Whatever a script does, it trains under `yolotune run` as it does under Python."""

import json
import shutil

import pytest
import yaml

from tests import forked
from tests.support import needs_model, tiny
from tests.users import SCRIPTS, fork, home, plan_with, weights
from yolotune.dataset.demo import generate
from yolotune.inputs import features

pytestmark = pytest.mark.trainer
EXACT = ["image_cache", "validation", "checkpoint"]
STEP = ["graph", "loss", "optimizer"]
EVERY = [*STEP, "augment", *EXACT]
SPAWN = {"YOLOTUNE_START_METHOD": "spawn"}


def both(tmp_path, script, *options, env=None, **settings):
    """The two folders, and what yolotune said. With `settings` it gets a plan, and otherwise no option."""
    plain, ours = (home(tmp_path / name) for name in ("plain", "ours"))
    for folder in (plain, ours):
        shutil.copytree(SCRIPTS / "same", folder, dirs_exist_ok=True)
        (folder / "saw.txt").touch()
    forked.python(plain, script)
    options += ("--plan", plan_with(ours, **settings)) if settings else ()
    said = forked.yolotune(ours, "run", *options, script, env=env).said
    assert (ours / "saw.txt").read_text() == (plain / "saw.txt").read_text()
    return plain, ours, "\n".join(said)


@pytest.mark.parametrize(
    ("script", "settings", "expected"),
    [
        ("own_loader.py", {}, "image_cache ran for 12"),
        ("chooses_its_workers.py", {}, "image_cache ran for 4"),
        ("resumes_a_finished_run.py", {}, "accelerations=image_cache"),
        ("resumes_after_halving.py", {}, "Resuming with the settings that the run had"),
        ("ultralytics_train.py", {}, "checkpoint ran for 3"),
        ("fork_reads_more.py", {}, "BaseDataset.load_image is not as Ultralytics released it"),
        ("patches_the_decoder.py", {}, "cv2.resize is not as Ultralytics released it"),
        ("fork_saves_more.py", {}, "BaseTrainer.save_model is not as Ultralytics released it"),
        ("fork_schedules_its_loss.py", {"accelerations": ["loss"]}, "BboxLoss.forward is not as Ultralytics"),
        (
            "replaces_on_the_object.py",
            {"accelerations": ["optimizer", "image_cache"]},
            "0 steps and fell back for 12; image_cache ran for 0",
        ),
        ("in_a_daemon.py", {"workers": 1}, "Not applied: workers=1, because this is a daemonic process"),
        ("changes_its_dataset.py", {"workers": 2}, "Not applied: workers=2, because a callback"),
        ("sets_a_value.py", {"workers": 1}, "Not applied: workers=1, because the script's YOLODataset"),
        ("sets_a_value.py", {"ranks": 2}, "Not applied: ranks=2, because the script's YOLODataset"),
    ],
)
def test_it_ends_on_the_same_weights(tmp_path, script, settings, expected):
    options = () if settings else ("--allow", "nothing")  # by default, this machine's idle cores would be used too
    plain, ours, said = both(tmp_path, script, *options, env=SPAWN if script == "sets_a_value.py" else None, **settings)
    assert expected in said, said
    assert weights(ours) == weights(plain) != {}


def test_threads_get_their_own_files_pixels_and_see_no_module_change(tmp_path):
    plain, _, said = both(tmp_path, "in_threads.py")
    assert (plain / "saw.txt").read_text().split() == ["1920", "0", "0"] and "image_cache" in said


def test_the_users_exception_is_raised_once_and_as_theirs(tmp_path):
    plain, _, said = both(tmp_path, "prunes.py", channels_last=True, accelerations=[*EXACT, "loss", "optimizer"])
    assert (plain / "saw.txt").read_text().count("pruned") == 2 and " is off" not in said


@pytest.mark.gpu
def test_a_graph_follows_whatever_a_layer_reads_or_steps_aside(tmp_path):
    plain, _, said = both(tmp_path, "schedules_its_layers.py", device="0", accelerations=["graph"])
    assert [line.split()[-1] for line in (plain / "saw.txt").read_text().splitlines()] == ["False", "True"] * 7
    assert said.count("graph is off") == 1 and "uses os, which cannot be watched" in said


def test_no_check_runs_the_users_code(tmp_path):
    _, _, said = both(tmp_path, "counts_its_calls.py", accelerations=EVERY, channels_last=True)
    assert "channels_last ran for 12" in said and "optimizer ran for 12" in said


def test_a_loop_of_the_users_gets_the_scalers_own_tensors(tmp_path):
    _, _, said = both(tmp_path, "own_loop.py", accelerations=STEP)
    assert said.count("the training loop is not as Ultralytics released it") == 3


def one_line(folder, call):
    lines = "import os", "from ultralytics import YOLO", call
    (folder / "train.py").write_text("\n".join(lines).replace("RUNS", "project=os.path.abspath('runs'), plots=False"))


@pytest.mark.parametrize("task", ["detect", "segment", "pose", "obb", "classify"])
def test_allowing_nothing_gives_the_same_bits_with_a_cold_and_a_warm_cache(tmp_path, task):
    folders = [tmp_path / name for name in ("plain", "cold", "warm")]
    data, model = (
        generate(tmp_path / "data", task, 40, 8, 96),
        tiny(task, tmp_path) if task != "classify" else "yolo11n-cls.yaml",
    )
    for folder in folders:
        folder.mkdir()
        one_line(
            folder, f"YOLO({model!r}).train(data={str(data)!r}, imgsz=64, epochs=3, close_mosaic=1, batch=4, RUNS)"
        )
    forked.python(folders[0], "train.py")
    for folder in folders[1:]:
        said = forked.yolotune(folder, "run", "--allow", "nothing", "train.py").said
        assert weights(folder) == weights(folders[0]) != {}
        assert "checkpoint ran for 3" in said[-1] and (task == "classify" or "image_cache ran for 30" in said[-1])


BLOCK = '''

class Wiring(nn.Module):
    """A block as forks add them, made of a new layer and Ultralytics' own."""

    def __init__(self, channels):
        super().__init__()
        self.mix, self.attend = Conv(channels, channels), Attend(channels)

    def forward(self, x):
        return x + self.attend(self.mix(x))


class Attend(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.scale, self.temperature = nn.Conv2d(channels, channels, 1), 2.0

    def forward(self, x):
        return x * F.softmax(self.scale(x.mean((2, 3), keepdim=True)) / self.temperature, 1)
'''


@pytest.mark.skipif("separate_pixels" not in features.names(), reason="this release has no augment")
@pytest.mark.gpu
def test_a_fork_that_adds_a_layer_and_a_block_keeps_all_seven(tmp_path):
    needs_model("yolo26n")
    fork(folder := home(tmp_path / "user"))
    with (folder / "ultralytics/nn/modules/block.py").open("a", encoding="utf-8") as file:
        file.write(BLOCK)
    tasks, parse = folder / "ultralytics/nn/tasks.py", "        elif m is Concat:\n"
    added = f"        elif m is Wiring:\n            c2, args = ch[f], [ch[f]]\n{parse}"
    text = (
        tasks.read_text(encoding="utf-8").replace(parse, added) + "\nfrom ultralytics.nn.modules.block import Wiring\n"
    )
    tasks.write_text(text, encoding="utf-8", newline="\r\n")
    model = yaml.safe_load((folder / "halved.yaml").read_text())
    model["backbone"].append([-1, 1, "Wiring", []])
    model["head"][0][0] = [1, 4]
    (folder / "wired.yaml").write_text(yaml.safe_dump(model))
    one_line(folder, "YOLO('wired.yaml').train(data='data/data.yaml', imgsz=64, epochs=2, batch=4, amp=False, RUNS)")
    plan = plan_with(folder, device="0", accelerations=EVERY, workers=1, channels_last=True)
    ended = forked.yolotune(folder, "run", "--plan", plan, "train.py")
    record = json.loads((folder / "runs/train/yolotune-run.json").read_text())
    assert "Wiring" in ended.output and "graph ran for 15" in ended.said[-1]
    # Workers that start at once make a few batches before `augment` is on.
    assert ended.said[-1].count("back for 0") >= 6 - features.starts_workers_at_once()
    assert record["turned_off"] == {} and record["settings"]["workers"] == 1

"""`run --resume` and `resume=auto` find a job's own run, and start, go on with, extend or leave it."""

import functools
import shutil
from importlib.metadata import version

import pytest

from tests import forked, stopping
from tests.support import ROOT, TINY, healthy, tree
from yolotune.api.start import downloads
from yolotune.api.start.identity import identity_of
from yolotune.dataset.demo import generate
from yolotune.training.run.keeping import state_file

pytestmark = pytest.mark.trainer
FOLDS = """
import os, pathlib, random, torch, yolotune
from ultralytics import YOLO

def anneal(trainer):
    trainer.optimizer.param_groups[1]["weight_decay"] *= 1 + random.random()
    print("TRAINED", trainer.epoch)

def crash(trainer):
    if (fold, trainer.epoch) == (1, 2) and os.path.exists("broken"):
        raise RuntimeError("a bug")

random.seed(0)
images = sorted(pathlib.Path("data/images/train").absolute().glob("*"))
for fold in range(3):
    pathlib.Path("data/fold.txt").write_text("".join(f"{each}\\n" for each in random.sample(images, 12)))
    pathlib.Path("data/fold.yaml").write_text("train: fold.txt\\nval: images/val\\nnames: [a, b, c]\\n")
    model = YOLO("tiny.yaml")
    model.add_callback("on_model_save", anneal)
    model.add_callback("on_train_batch_end", crash)
    results = model.train(data="data/fold.yaml", imgsz=64, epochs=3, batch=4, nbs=4, plots=False, project=os.getcwd())
    size = sum(float(each.double().abs().sum()) for each in model.model.parameters())
    print("RESULT", results.results_dict, results.box.maps, results.save_dir.name, model.trainer.best.name, size)
"""


def home(folder):
    generate(folder / "data", "detect", 16, 4, 96)
    shutil.copyfile(TINY, folder / "tiny.yaml")
    return folder


def command(folder, *more, epochs=3):
    job = "data=data/data.yaml model=tiny.yaml imgsz=64 batch=4 close_mosaic=1 plots=False resume=auto"
    return ["train", *job.split(), f"epochs={epochs}", f"project={folder / 'runs'}", *more]


def printed(ended, word):
    return [line.partition(word)[2] for line in ended.output.splitlines() if word in line]


def says(ended, words):
    return any(words in line for line in ended.said)


@pytest.fixture
def unfinished(tmp_path):
    """A folder in which the command was killed in its third epoch."""
    folder = home(tmp_path / "here")
    stopping.stopped(folder, command(folder), functools.partial(stopping.at_a_batch, 2, 3))
    return folder


def test_a_script_with_three_folds_trains_only_what_is_left(tmp_path):
    whole, broken = home(tmp_path / "whole"), home(tmp_path / "broken")
    (whole / "folds.py").write_text(FOLDS), (broken / "folds.py").write_text(FOLDS), (broken / "broken").touch()
    expected = printed(forked.yolotune(whole, "run", "--resume", "folds.py"), "RESULT")
    assert "a bug" in forked.yolotune(broken, "run", "--resume", "folds.py", code=1).output

    (broken / "folds.py").write_text(
        FOLDS.replace('"broken"', '"mended"').replace("random.seed(0)", "random.seed(0); yolotune.enable(resume=True)")
    )
    ended = forked.python(broken, "folds.py")
    assert printed(ended, "TRAINED ") == ["2", "0", "1", "2"] and printed(ended, "RESULT") == expected
    assert says(ended, "code has changed since that run was last started: folds.py")
    assert says(ended, "the callback crash, the callback anneal")
    assert len(set(expected)) == 3


def test_a_finished_run_is_left_alone_or_extended(unfinished):
    run = unfinished / "runs" / "train"
    forked.yolotune(unfinished, *command(unfinished))
    before, rows = tree(unfinished / "runs"), stopping.rows(run)
    assert (
        says(forked.yolotune(unfinished, *command(unfinished)), "has finished") and tree(unfinished / "runs") == before
    )

    longer = command(unfinished, epochs=6)
    ended = stopping.stopped(unfinished, longer, functools.partial(stopping.at_a_batch, 4, 3))
    assert (
        says(ended, "from 3 epochs to 6")
        and says(ended, "learning rate goes from")
        and says(ended, "Mosaic comes back")
    )
    forked.yolotune(unfinished, *longer)
    assert stopping.rows(run)[:3] == rows and [row["epoch"] for row in stopping.rows(run)] == list("123456")
    assert [path.name for path in run.parent.iterdir()] == ["train"]


def test_another_job_never_starts_over_an_unfinished_run_and_two_that_fit_are_listed(unfinished):
    run = unfinished / "runs" / "train"
    before = tree(run)
    assert says(forked.yolotune(unfinished, *command(unfinished, "exist_ok=True", "seed=1", epochs=1)), "another job's")
    shutil.copytree(unfinished / "data", unfinished / "other")
    (unfinished / "other/labels/train/00000.txt").write_text("0 0.5 0.5 0.1 0.1\n")
    assert not says(forked.yolotune(unfinished, *command(unfinished, "data=other/data.yaml")), "Going on")
    assert tree(run) == before and len(list(run.parent.iterdir())) == 3

    shutil.copytree(run, run.with_name("copy"))
    output = forked.yolotune(unfinished, *command(unfinished), code=2).output
    assert "runs/copy" in output and "runs/train" in output and tree(run) == before


def test_a_run_that_was_moved_goes_on_and_says_when_that_is_not_exact(unfinished, tmp_path):
    there, edited = (shutil.copytree(unfinished, tmp_path / name) for name in ("there", "edited"))
    forked.yolotune(unfinished, *command(unfinished))
    shutil.move(unfinished, unfinished := tmp_path / "gone")
    assert not says(forked.yolotune(there, *command(there)), "exact")
    assert stopping.differences(there / "runs/train", unfinished / "runs/train") == []

    ended = forked.yolotune(edited, *command(edited), env={"SLURM_CPUS_PER_TASK": "1"})
    assert says(ended, "no longer exactly") and says(ended, "the hardware was") and not says(ended, "threads=2")
    assert len(stopping.rows(edited / "runs/train")) == 3


@pytest.mark.parametrize("damage", ["missing", "damaged"])
def test_without_its_state_a_run_goes_on_by_ultralytics_resume(unfinished, damage):
    file = unfinished / "runs/train" / state_file.NAME
    content = bytearray(file.read_bytes())
    content[len(content) // 2 : len(content) // 2 + 999] = 999 * b"x"
    file.unlink() if damage == "missing" else file.write_bytes(content)
    assert says(forked.yolotune(unfinished, *command(unfinished)), f"not exact: its yolotune.state is {damage}")
    assert [row["epoch"] for row in stopping.rows(file.parent)] == list("123") and state_file.read(file.parent).results


def test_a_torn_checkpoint_is_written_again(unfinished, tmp_path):
    other = shutil.copytree(unfinished, tmp_path / "other")
    (other / "runs/train/weights/last.pt").write_bytes(b"PK")
    for folder in (unfinished, other):
        forked.yolotune(folder, *command(folder))
    assert stopping.differences(other / "runs/train", unfinished / "runs/train") == []


def test_a_run_that_was_killed_in_its_first_epoch_starts_again_in_its_folder(unfinished, tmp_path):
    early = home(tmp_path / "early")
    stopping.stopped(early, command(early), functools.partial(stopping.at_a_batch, 0, 1))
    for folder in (unfinished, early):
        forked.yolotune(folder, *command(folder))
    assert stopping.differences(early / "runs/train", unfinished / "runs/train") == []


def test_patience_does_not_start_anew(tmp_path):
    folder = home(tmp_path / "here")
    words = command(folder, "patience=3", "lr0=0", "warmup_bias_lr=0", "optimizer=SGD", epochs=9)
    (folder / "stalls.py").write_text(
        "from ultralytics.models.yolo.detect import DetectionTrainer\n"
        "class Stalls(DetectionTrainer):\n"
        "    def validate(self):\n"
        "        return super().validate()[0], 1 / (1 + self.epoch)\n"
    )
    words.append("trainer=stalls:Stalls")
    stopping.stopped(folder, words, functools.partial(stopping.at_a_batch, 2, 3))
    forked.yolotune(folder, *words)
    assert len(stopping.rows(folder / "runs/train")) == 4
    assert says(forked.yolotune(folder, *words, "epochs=20"), "ended early, after 4 epochs")


def test_a_run_with_a_state_of_version_1_goes_on(tmp_path):
    stored, run = ROOT / "tests/data/format-1", tmp_path / "here/runs/train"
    generate(tmp_path / "here/data", "classify", 12, 3, 96)
    shutil.copyfile(stored / "state-model.yaml", tmp_path / "here/small-cls.yaml")
    run.mkdir(parents=True)
    shutil.copyfile(stored / state_file.NAME, run / state_file.NAME)
    record = (stored / "state-run.json").read_text().replace("{here}", str(tmp_path / "here"))
    (run / "yolotune-run.json").write_text(record)
    words = command(tmp_path / "here", "data=data", "model=small-cls.yaml", "optimizer=SGD")
    if version("ultralytics").startswith("8.3."):  # its optimizer has other groups
        assert "Go on with Ultralytics 8.4.190" in forked.yolotune(tmp_path / "here", *words, code=2).output
        assert state_file.read(run).epochs_done == 1
        return
    assert says(forked.yolotune(tmp_path / "here", *words), "after epoch 1")
    assert [row["epoch"] for row in stopping.rows(run)] == list("123")


@pytest.mark.parametrize("name", ["yolo11n.pt", "yolov5n.pt", "https://example.org/best.pt"])
def test_first_weights_count_by_their_content_from_before_their_download_on(own_data, tmp_path, monkeypatch, name):
    def key():
        return identity_of({"model": name, "data": str(own_data)}, healthy().machine).key

    monkeypatch.chdir(tmp_path)
    file = tmp_path / name.rpartition("/")[2].replace("v5n", "v5nu")
    monkeypatch.setattr(downloads, "_fetch", lambda kind, name: file.write_bytes(b"published"))
    before = key()
    assert file.exists() and key() == before
    file.write_bytes(b"fine-tuned")
    assert key() != before

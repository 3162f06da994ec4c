"""`resume` continues the run that this plan and these arguments started."""

import shutil

import pytest
import yaml

import yolotune
from tests.support import TINY, tree
from yolotune.dataset.demo import generate

pytestmark = pytest.mark.trainer


@pytest.fixture
def other_data(tmp_path):
    return str(generate(tmp_path / "other", train=16, val=4, width=96))


def interrupt(file, **args):
    with pytest.raises(KeyboardInterrupt):
        yolotune.train(file, **args)


def epochs(folder):
    return len((folder / "results.csv").read_text().splitlines()) - 1


def arguments(folder):
    return yaml.safe_load((folder / "args.yaml").read_text())


@pytest.mark.parametrize("recorded", [True, False])
def test_each_plan_resumes_its_own_run(plan, other_data, own_data, tmp_path, recorded):
    """Without a record, they are runs of plain Ultralytics or of an earlier yolotune."""
    a, b = plan("Interrupted"), plan("Interrupted", {"data": other_data, "name": "b"}, "b.yaml")
    for file in (a, b):
        interrupt(file)
    for record in [] if recorded else tmp_path.glob("runs/*/yolotune-run.json"):
        record.unlink()
    before = tree(tmp_path / "runs/b")
    yolotune.train(a, resume=True)
    assert tree(tmp_path / "runs/b") == before
    assert (epochs(tmp_path / "runs/a"), arguments(tmp_path / "runs/a")["data"]) == (2, str(own_data))
    with pytest.raises(yolotune.InputError, match="has finished"):
        yolotune.train(a, resume=True)


def test_a_run_goes_on_with_its_own_arguments_and_settings(plan, other_data, tmp_path, capsys):
    file = plan("Interrupted", workers=1, staged=True)
    interrupt(file, imgsz=96, data=other_data, batch=8, workers=0, lr0=0.02, optimizer="SGD")
    yolotune.train(file, resume=True, patience=7)
    ran = arguments(tmp_path / "runs/a")
    assert [ran[key] for key in ("imgsz", "data", "batch", "lr0", "patience")] == [96, other_data, 8, 0.02, 7]
    assert capsys.readouterr().err.count("other-96-") == 2 and epochs(tmp_path / "runs/a") == 2


def test_in_doubt_the_candidates_are_listed_and_nothing_is_trained(plan, other_data, cli, tmp_path):
    file = plan("Interrupted")
    for size in (96, 128):
        interrupt(file, imgsz=size)
    before, checkpoints = tree(tmp_path / "runs"), sorted(map(str, tmp_path.glob("runs/*/weights/last.pt")))
    foreign = plan("Interrupted", {"data": other_data}, "b.yaml")
    for printed in (cli("train", file, "resume"), cli("train", foreign, "resume=True")):
        assert printed.code == 2 and all(f"resume={path}" in printed.err for path in checkpoints)
    assert tree(tmp_path / "runs") == before
    assert cli("train", file, "resume=True", "imgsz=96").code == 0
    assert sorted(map(epochs, tmp_path.glob("runs/*"))) == [1, 2] and epochs(tmp_path / "runs/a") == 2


def test_a_named_checkpoint_keeps_its_data_and_writes_where_it_now_lies(plan, other_data, own_data, tmp_path, capsys):
    from ultralytics import YOLO

    interrupt(plan("Interrupted"))
    moved, before = shutil.copytree(tmp_path / "runs/a", tmp_path / "moved"), tree(tmp_path / "runs")
    yolotune.apply(plan(None, {"data": other_data}, "b.yaml"), model := YOLO(TINY))
    model.train(resume=moved / "weights/last.pt", epochs=9)
    assert (epochs(moved), arguments(moved)["data"]) == (2, str(own_data)) and tree(tmp_path / "runs") == before
    assert "ignored: epochs=9" in capsys.readouterr().err


def test_a_plan_that_was_rewritten_for_other_data_does_not_take_the_old_run(plan, other_data):
    interrupt(plan("Interrupted"))
    with pytest.raises(yolotune.InputError, match="None of the runs"):
        yolotune.train(plan("Interrupted", {"data": other_data}), resume=True)


def test_two_ranks_resume(plan, tmp_path):
    file = plan("Interrupted", ranks=2, threads=1)
    interrupt(file)
    yolotune.train(file, resume=True)
    assert [epochs(folder) for folder in tmp_path.glob("runs/*")] == [2]


def test_a_folder_that_another_job_has_reused_is_not_ours(plan, own_data, tmp_path):
    from ultralytics import YOLO

    from tests.faults import Interrupted

    interrupt(file := plan("Interrupted"))
    place = {"project": str(tmp_path / "runs"), "name": "a", "exist_ok": True}
    with pytest.raises(KeyboardInterrupt):
        YOLO(TINY).train(trainer=Interrupted, data=str(own_data), imgsz=96, epochs=3, plots=False, **place)
    with pytest.raises(yolotune.InputError, match="None of the runs"):
        yolotune.train(file, resume=True)


def test_neither_a_live_run_nor_a_later_checkpoint_is_overwritten(plan, tmp_path):
    from ultralytics import YOLO

    def resume_meanwhile(trainer):
        if trainer.epoch == 1:
            with pytest.raises(yolotune.InputError, match="still training"):
                yolotune.train(file, resume=True)

    model, file = YOLO(TINY), plan()
    model.add_callback("on_train_epoch_start", resume_meanwhile)
    yolotune.train(file, model, save_period=1)
    before = tree(tmp_path / "runs/a")
    yolotune.train(file, resume=tmp_path / "runs/a/weights/epoch0.pt")
    assert tree(tmp_path / "runs/a") == before and len(list(tmp_path.glob("runs/*/weights/last.pt"))) == 2


def test_class_folders_with_a_yaml_file_among_them(plan, tmp_path):
    from ultralytics import YOLO

    def stop(trainer):
        if trainer.epoch == 1:
            raise KeyboardInterrupt

    data, model = generate(tmp_path / "classes", "classify", 12, 3, 64), YOLO("yolo11n-cls.yaml")
    (data / "info.yaml").write_text("licence: CC0")
    model.add_callback("on_train_epoch_start", stop)
    file = plan(train={"model": "yolo11n-cls.yaml", "data": str(data)})
    with pytest.raises(KeyboardInterrupt):
        yolotune.train(file, model)
    yolotune.train(file, resume=True)
    assert epochs(tmp_path / "runs/a") == 2

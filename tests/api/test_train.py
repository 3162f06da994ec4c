"""`yolotune train` is ordinary training, with ordinary checkpoints."""

import json
import uuid
import zipfile

import pytest
import yaml

import yolotune
from tests.support import TINY, finish_under_torchrun, marked, run, tree, wait_for
from yolotune.dataset.demo import generate
from yolotune.domain.result import Measured
from yolotune.training.run.pace_warning import PaceWarning
from yolotune.training.step_clock import Step

trains = pytest.mark.trainer


def weights_by_rank(tmp_path):
    seen = [json.loads(line) for line in (tmp_path / "seen.jsonl").read_text().splitlines()]
    return [[line["weights"] for line in seen if line.get("rank") == rank] for rank in (0, 1)]


@trains
def test_python_users_keep_their_callbacks_and_can_resume(plan, tmp_path):
    import torch
    from ultralytics import YOLO

    class Stop(Exception):
        pass

    def stop_in_second_epoch(trainer):
        assert (torch.get_num_threads(), trainer.train_loader.num_workers) == (3, 0)  # no worker beside a callback
        if trainer.epoch == 1:
            raise Stop

    file, threads = (
        plan(threads=3, workers=1, channels_last=True, amp="bf16", allocator="glibc"),
        torch.get_num_threads(),
    )
    model = YOLO(TINY)
    model.add_callback("on_train_epoch_start", stop_in_second_epoch)
    yolotune.apply(file, model)
    with pytest.raises(Stop):
        model.train(epochs=3)
    assert torch.get_num_threads() == threads

    last = tmp_path / "runs" / "a" / "weights" / "last.pt"
    with zipfile.ZipFile(last) as archive:
        pickled = archive.read(next(name for name in archive.namelist() if name.endswith("data.pkl")))
    assert b"yolotune." not in pickled and b"ultralytics.nn" in pickled
    assert yolotune.train(file, resume=True, epochs=3) is not None
    assert len((last.parents[1] / "results.csv").read_text().splitlines()) == 1 + 3
    assert len(YOLO(last).predict(torch.zeros(1, 3, 64, 64))) == 1


@trains
def test_two_ranks_train_one_model_and_validate_all_of_it(plan, tmp_path, own_data):
    from ultralytics import YOLO

    metrics = yolotune.train(plan("Witness", {"epochs": 3, "nbs": 32}, ranks=2, threads=1, channels_last=True))
    first, second = weights_by_rank(tmp_path)
    assert first == second and len(set(first)) > 1
    folder = tmp_path / "runs" / "a"
    alone = YOLO(folder / "weights" / "best.pt").val(data=str(own_data), imgsz=64, plots=False, project=str(tmp_path))
    labels = sum(len(f.read_text().splitlines()) for f in (own_data.parent / "labels" / "val").glob("*.txt"))
    assert metrics.nt_per_class.sum() == labels and metrics.results_dict == pytest.approx(alone.results_dict, abs=1e-4)
    assert yaml.safe_load((folder / "args.yaml").read_text())["batch"] == 16


@trains
def test_a_dead_rank_ends_training_and_leaves_no_process(plan, tmp_path):
    token = uuid.uuid4().hex
    done = run(
        "train", plan("SecondRankDies", ranks=2, threads=1, workers=1), cwd=tmp_path, env={"TEST_MARK": token}, code=1
    )
    assert "Training failed" in done.stderr
    wait_for(lambda: not marked(token), 10)


@trains
def test_two_torchrun_nodes_on_loopback(plan, tmp_path):
    finish_under_torchrun(tmp_path, "train", plan("Witness", threads=1))
    first, second = weights_by_rank(tmp_path)
    assert first and first == second and (tmp_path / "runs" / "a" / "weights" / "best.pt").exists()


@trains
def test_a_plan_stages_on_first_use_and_says_where(plan, tmp_path, capsys):
    data = generate(tmp_path / "large", train=16, val=4, width=400)
    before = tree(data.parent)
    yolotune.train(plan(train={"data": str(data), "epochs": 1}, staged=True), stage_dir=tmp_path / "fast")
    assert yaml.safe_load((tmp_path / "runs" / "a" / "args.yaml").read_text())["data"] == str(data)
    assert f"Staging the dataset in {tmp_path / 'fast'}" in capsys.readouterr().err
    assert list((tmp_path / "fast").glob("*/labels/train.cache"))
    assert tree(data.parent).items() ^ before.items() == {("labels/val.cache", tree(data.parent)["labels/val.cache"])}


@pytest.mark.parametrize(
    ("change", "words", "cause"),
    [
        ({"threads": 0}, [], "threads is 0"),
        ({"thread": 2}, [], "'thread' is not a key"),
        ({"cache": "tape"}, [], "settings.cache"),
        ({"ranks": 2}, ["batch=15"], "does not divide among 2 ranks"),
        ({}, ["epoch=3"], "Did you mean epochs"),
        ({}, ["data=/nowhere/data.yaml"], "no dataset at"),
        ({}, ["device=gpu"], "not a device"),
    ],
)
def test_a_bad_plan_or_override_is_exit_2(cli, plan, change, words, cause):
    printed = cli("train", plan(**change), *words)
    assert printed.code == 2 and cause in printed.err and "Fix:" in printed.err


@pytest.mark.parametrize(("wait", "work", "said"), [(0.0, 0.17, []), (0.3, 0.16, ["loader"]), (0.0, 0.4, ["device"])])
def test_a_slow_run_is_reported_once_with_its_stage(wait, work, said):
    warnings = []
    pace = PaceWarning(Measured(images_per_second=100, wait_share=0.0), warnings.append)
    for _ in range(500):
        pace.saw(Step(16, wait, work))
    assert [warning.split("The ")[1].split()[0] for warning in warnings] == said


@pytest.mark.trainer
def test_ranks_exchange_the_gradients_of_a_layer_that_is_unfrozen_later(plan, tmp_path):
    import torch

    run("train", plan("Unfreezes", {"batch": 8, "optimizer": "SGD", "val": False}, ranks=2, threads=1), cwd=tmp_path)
    one, other = (torch.load(tmp_path / f"runs/a/rank-{rank}.pt")["weights"] for rank in (0, 1))
    assert all(map(torch.equal, one, other))

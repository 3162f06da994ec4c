import json
from operator import attrgetter
from pathlib import Path
from statistics import geometric_mean

import pytest
import yaml

import yolotune
from benchmarks import grids
from tests.support import card, healthy
from yolotune.advice.recommend import estimated_rates, recommendation, timing_of
from yolotune.domain.units import GIB, MIB
from yolotune.inputs import installed
from yolotune.knobs.costs import cards
from yolotune.tuning.predict import footprint
from yolotune.tuning.predict.rates import Rates


def test_it_runs_without_a_dataset_and_marks_its_config_as_an_estimate(cli):
    printed = json.loads(cli("recommend", "--json", "--out", "a.yaml", "--model", "yolo11s.pt", "patience=5").out)
    assert (printed["schema"], printed["dataset"], printed["estimate"]) == (1, None, True)
    assert printed["reasons"].keys() == {"workers", "batch", "cache", "amp"} <= printed["settings"].keys()
    config = yaml.safe_load(text := Path("a.yaml").read_text())
    assert "An estimate" in text and config.keys() <= installed.default_args().keys() and config["patience"] == 5


def test_options_describe_another_machine(cli, shapes):
    def settings(*words):
        return json.loads(cli("recommend", "--json", "--cpus", "32", "--ram", "128G", *words).out)["settings"]

    large, small = settings("--gpu-memory", "80G"), settings("--gpu-memory", "4G", "--model", "yolo11m.pt")
    assert (
        (large["batch"], large["amp"], large["device"]) == (64, "fp16", "0")
        and large["workers"] >= 8
        and small["batch"] <= 8
    )
    assert settings("--gpu-memory", "24G", "--shm", "64M")["workers"] == 1
    assert settings("--gpu-memory", "24G", "--gpus", "4")["ranks"] == 4
    assert (settings("--gpus", "0")["workers"], settings("--gpus", "0")["amp"]) == (0, "off")
    settings("--gpu-memory", "24G", "--out", "one-gpu.yaml")
    assert "device" not in yaml.safe_load(Path("one-gpu.yaml").read_text())
    assert "Train: 96 images" in cli("recommend", shapes()).out


@pytest.mark.parametrize(("images", "cache"), [(5_000, "ram"), (500_000, "none")])
def test_a_cache_is_advised_where_decoding_limits_and_it_fits(images, cache):
    assert recommendation(healthy(dataset__train_images=images, dataset__decode_seconds=0.1)).settings.cache == cache


def test_it_keeps_headroom_and_avoids_faulty_fp16():
    advice = recommendation(
        healthy(
            machine__shm__free_bytes=700 * MIB, machine__gpus=(card(name="GeForce GTX 1660 Ti", free_bytes=6 * GIB),)
        )
    )
    assert advice.settings.amp == "off"
    assert advice.footprint.shm_bytes <= 0.85 * 700 * MIB and advice.footprint.gpu_bytes <= 0.85 * 6 * GIB


@pytest.mark.parametrize("name", ["coco", "photos", "classify", "gpu/nvidia-h200"])
def test_estimated_speeds_are_near_the_recorded_trials(name):
    """Speeds differ twofold between the machines recorded."""
    grid = grids.load(name)
    trials = [(trial, estimated_rates(grid.context, trial.requested)) for trial in grid.trials]
    for stage in ("device", "loader"):
        ratios = [getattr(rates, stage)(trial.requested) / getattr(trial.costs, stage) for trial, rates in trials]
        assert 0.5 < geometric_mean(ratios) < 2.5


@pytest.mark.parametrize("name", ["coco", "photos", "gpu/nvidia-h200"])
def test_estimated_memory_is_near_the_recorded_peaks(name):
    """Not classify's: its RAM cache holds full-size images, of which a trial has only a sample."""
    grid = grids.load(name)
    for trial in grid.trials:
        needs = footprint.project(grid.context, trial.requested)
        assert 0.7 < needs.ram_bytes / trial.peak_ram_bytes < 1.7
        assert not trial.peak_gpu_bytes or 0.9 < needs.gpu_bytes / trial.peak_gpu_bytes < 1.3


@pytest.mark.parametrize("name, low, high", [("classify", 0.4, 0.6), ("hd-segment", 0.99, 1.01)])
def test_a_staged_copy_makes_augmenting_cheaper_only_for_classification(name, low, high):
    grid = grids.load(name)
    cached = next(t for t in grid.trials if (s := t.requested).cache == "ram" and not (s.staged or s.workers))
    rates = Rates(grid.context, cached.requested, cached.costs)
    assert low < rates.loader(cached.requested.but(staged=True)) / rates.loader(cached.requested) < high


def test_it_advises_the_batch_that_was_fastest_on_a_real_gpu():
    grid = grids.load("gpu/nvidia-h200")
    seconds = grid.seconds()
    assert recommendation(grid.context).settings.batch == min(seconds, key=seconds.get).batch


@pytest.mark.parametrize(
    "name, known",
    [
        ("Tesla T4", "T4"),
        ("NVIDIA A100-SXM4-80GB", "A100 80GB"),
        ("NVIDIA H100 80GB HBM3", "H100"),
        ("NVIDIA GeForce RTX 4070 Ti SUPER", "RTX 4070 Ti SUPER"),
        ("a100-80", "A100 80GB"),
        ("A100 80G", "A100 80GB"),
        ("NVIDIA A10-4Q", None),
        ("rtx3060ti", "RTX 3060 Ti"),
        ("4090", "RTX 4090"),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", None),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", None),
        ("NVIDIA T400", None),
    ],
)
def test_cards_are_known_by_nvmls_names_and_as_typed(name, known):
    assert getattr(cards.named(name), "name", None) == known


def test_a_card_sets_the_time_and_a_large_model_still_gets_spare_workers(cli, large):
    def advised(gpu):
        return yolotune.recommend(large, model="yolo11x.pt", cpus=16, ram="64G", gpu=gpu, args={"batch": 4})

    slow, fast = advised("T4"), advised("RTX 5090")
    assert slow.job_seconds[0] > 2 * fast.job_seconds[0] and fast.job_seconds[1] > fast.job_seconds[0]
    assert (slow.settings, slow.reasons, slow.job_seconds) == attrgetter("settings", "reasons", "job_seconds")(
        advised("T4")
    )
    assert advised("V100 32GB").machine.gpus[0].total_bytes == 32 * GIB
    assert recommendation(healthy(parameters=57_000_000)).settings.workers >= 8
    assert "data sheet of the T4" in cli("recommend", large, "--gpu", "t4").out
    assert (printed := cli("recommend", "--gpu", "Voodoo")).code == 2 and "RTX 5090" in printed.err


def test_a_measurement_corrects_the_guess_for_its_own_job():
    grid = grids.load("coco")
    own = recommendation(grid.context, timing_of(grid.context, grid.trials, "today"))
    measured = [t.job_seconds(grid.context.job.epochs) for t in grid.trials if t.requested == own.settings]
    assert own.job_seconds[0] < geometric_mean(measured) < own.job_seconds[1] < 1.6 * own.job_seconds[0]

"""`estimate`: whether each job fits, and how long it takes."""

import json

import pytest

import yolotune
from benchmarks.synthetic import Synthetic
from tests.support import TINY, card, healthy, tree
from yolotune.domain.options import Options
from yolotune.domain.units import GIB
from yolotune.search.glance import glance


def glanced(context, deadline=None):
    return glance(context, Options(budget=900), Synthetic(1, context=context).measure, (), deadline)


@pytest.mark.trainer
def test_each_model_and_size_is_timed_and_recommend_then_uses_it(cli, own_data):
    before, job = tree(own_data.parent), (own_data, "--epochs", 50, "--device", "cpu")
    assert "typical" in cli("recommend", *job, "--model", TINY, "--imgsz", 64).out
    printed = json.loads(cli("estimate", *job, "--model", TINY, "--imgsz", "96,64", "--deadline", "8h", "--json").out)
    assert [(each["model"], each["imgsz"], each["fits"]) for each in printed["jobs"]] == [
        (TINY, 96, True),
        (TINY, 64, True),
    ]
    for each in printed["jobs"]:
        assert 50 * each["plan"]["epoch_seconds"] < each["plan"]["job_seconds"] <= each["baseline"]["job_seconds"]
        assert each["baseline"]["in_time"] is True
    advice = yolotune.recommend(own_data, model=TINY, imgsz=64, epochs=50, device="cpu")
    assert "this job as it was timed here" in advice.basis and tree(own_data.parent) == before
    assert "tiny.yaml at 64 as it was timed" in cli("recommend", *job, "--model", TINY, "--imgsz", 32).out
    assert "typical" in cli("recommend", *job, "--model", TINY, "--cpus", 64).out


def test_a_deadline_marks_what_only_tuning_brings_in_time():
    (job, trials), context = glanced(healthy()), healthy()
    assert len(trials) == 2 and job.plan.job_seconds < job.baseline.job_seconds and job.plan.in_time is None
    marked = glanced(context, (job.plan.job_seconds + job.baseline.job_seconds) / 2)[0]
    assert (marked.baseline.in_time, marked.plan.in_time) == (False, True)


@pytest.mark.parametrize("gib, fits", [(6, True), (0.7, False)])
def test_a_model_that_fits_only_with_other_settings_or_not_at_all(gib, fits):
    small = card(total_bytes=int(gib * GIB), free_bytes=int(gib * GIB))
    job = glanced(healthy(machine__gpus=(small,), parameters=57_000_000))[0]
    assert (job.fits, job.baseline.status, job.baseline.job_seconds) == (fits, "gpu_oom", None) and job.reason
    assert bool(job.plan.job_seconds) == fits


def test_a_large_model_on_a_cpu_is_timed_in_small_steps_and_reported_at_its_own_batch():
    context, batches = healthy(machine__gpus=(), parameters=57_000_000), []

    def measure(request):
        batches.append(request.settings.rank_batch)
        return Synthetic(1, context=context).measure(request)

    assert glance(context, Options(budget=1e5), measure, (), None)[0].baseline.settings.batch == 16
    assert set(batches) == {4}


@pytest.mark.parametrize(
    "words, cause",
    [
        (("--model", "yolo11n.pt,yolo11q.pt"), "yolo11q.pt"),
        (("--imgsz", "320,large"), "imgsz"),
        (("--imgsz", ","), "lists nothing"),
        (("--deadline", "friday"), "--deadline"),
    ],
)
def test_bad_input_is_refused_before_anything_is_timed(cli, shapes, words, cause):
    assert (printed := cli("estimate", shapes(), *words)).code == 2 and cause in printed.err

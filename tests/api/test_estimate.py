"""`estimate`: whether each job fits, and how long it takes."""

import json
import shlex
from dataclasses import replace

import pytest

import yolotune
from benchmarks.synthetic import Synthetic
from tests.support import TINY, card, healthy, tree
from yolotune.advice.forecast import completed
from yolotune.domain.forecast import Forecast
from yolotune.domain.options import Options
from yolotune.domain.protocol import TrialReport, Validation
from yolotune.domain.settings import Settings
from yolotune.domain.trial import WARM, Request
from yolotune.domain.units import GIB
from yolotune.report import changes, forecast
from yolotune.report.terminal import Screen
from yolotune.tuning.measure.parts import Parts
from yolotune.tuning.predict.processes import Process
from yolotune.tuning.search.quick_estimate import in_short_steps, once_settled, quick_estimate


def glanced(context, deadline=None):
    job, trials = quick_estimate(context, Options(budget=900), Synthetic(1, context=context).measure)
    return completed(context, job, deadline), trials


@pytest.mark.trainer
@pytest.mark.thorough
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
    assert "scaled from a timing of this job" in advice.basis and tree(own_data.parent) == before
    assert "tiny.yaml at 64 here" in cli("recommend", *job, "--model", TINY, "--imgsz", 32).out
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

    assert quick_estimate(context, Options(budget=1e5), measure)[0].baseline.settings.batch == 16
    assert set(batches) == {4}


@pytest.mark.parametrize("images, decodes", [(128, False), (129, True)])
def test_small_steps_count_no_decoding_where_the_real_batchs_buffer_holds_the_dataset(images, decodes):
    context = healthy(machine__gpus=(), parameters=57_000_000, dataset__train_images=images)
    machine = Synthetic(1, context=context)
    trial = in_short_steps(context, lambda request: machine.trial(request.settings))(Request(Settings(0, 16), True))
    assert (trial.costs.load > 0) == decodes
    assert 1 / trial.images_per_second == pytest.approx(trial.costs.device + trial.costs.loader)


def test_small_steps_are_charged_the_page_faults_of_a_full_batch_unless_memory_is_kept():
    context = healthy(machine__gpus=(), parameters=57_000_000)
    timed = Synthetic(1, context=context).trial(Settings(0, 4))
    measure = in_short_steps(context, lambda request: replace(timed, requested=request.settings))
    plain, kept = (measure(Request(Settings(0, 16, allocator=each), True)) for each in ("default", "glibc"))
    assert plain.costs.device / kept.costs.device == pytest.approx(1.08)


@pytest.mark.parametrize("seconds, gap, whole_epochs", [(3, 0.2, [False, True]), (30, 1.0, [False])])
def test_a_quick_trial_is_repeated_for_the_pause_that_a_run_has_after_its_first(seconds, gap, whole_epochs):
    asked = []

    def measure(request):
        asked.append(request.whole_epoch)
        trial = Synthetic(1, context=healthy()).trial(request.settings)
        return replace(trial, wall_seconds=seconds, gap_seconds=1.0 if len(asked) == 1 else 0.2)

    trial = once_settled(measure)(Request(Settings(), True))
    assert (trial.gap_seconds, asked, trial.wall_seconds) == (gap, whole_epochs, seconds * len(asked))


@pytest.mark.parametrize("whole_epoch", [False, True])
def test_a_process_times_its_pause_again_only_on_request(whole_epoch):
    parts, process = Parts(healthy()), Process(WARM, Settings())
    request = Request(Settings(), True, process=WARM, whole_epoch=whole_epoch)
    parts.completed(request, process, TrialReport(Settings(), validation=Validation(0.1), gap=1.0), ())
    assert parts.validates(request, process) == parts.saves(request, process) == whole_epoch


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


def test_a_row_marked_if_tuned_has_its_settings_and_a_command_that_does_tune(capsys):
    context = healthy(job__args={"lr0": 0.02}, job__epochs=20)
    unmarked = glanced(context)[0]
    tuned = unmarked.plan.job_seconds + unmarked.tuning_seconds
    assert glanced(context, tuned - 1)[0].plan.in_time is False  # the sweep's own time counts
    job = glanced(context, tuned + 1)[0]
    forecast.show(Screen(), Forecast(context.machine, (job,), tuned + 1))
    printed, words = capsys.readouterr().out, shlex.split(job.command)
    assert (
        "if tuned" in printed
        and changes.listed(job.baseline.settings, job.plan.settings) in printed
        and job.command in printed
    )
    assert words[:2] == ["yolotune", "train"] and {"epochs=20", "lr0=0.02", "data=/data/data.yaml"} <= set(words)
    assert words[-4:] == ["--allow", "settings", "--budget", f"{job.tuning_seconds / 60:.0f}m"]

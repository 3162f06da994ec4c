"""Real trials measure the real job, and report what took effect."""

import json
import os
from dataclasses import replace

import pytest

from tests.support import healthy, tree
from yolotune.dataset.demo import generate
from yolotune.domain.options import Options
from yolotune.domain.protocol import TrialReport, Validation, Window
from yolotune.domain.settings import Settings
from yolotune.domain.trial import Request, Trial
from yolotune.inputs import features, installed
from yolotune.probe import probe_machine
from yolotune.tuning.measure.projection import of_all_ranks, projected
from yolotune.tuning.search.durations import further_optimizer_steps

pytestmark = pytest.mark.trainer
BASE = Settings(batch=8)


@pytest.fixture
def witness(run_trial, tmp_path):
    def seen(settings, **more):
        file = tmp_path / "seen.jsonl"
        file.unlink(missing_ok=True)
        trial = run_trial(settings, trainer="Witness", source=str(file), **more)
        assert trial.ok, trial.message
        return [json.loads(line) for line in file.read_text().splitlines()]

    return seen


@pytest.mark.parametrize(
    ("task", "model"),
    [
        ("detect", "yolo11n"),
        ("segment", "yolo11n-seg"),
        ("pose", "yolo11n-pose"),
        ("obb", "yolo11n-obb"),
        ("classify", "yolo11n-cls"),
    ],
)
def test_each_task_runs_plain_and_with_every_cpu_knob_and_leaves_the_dataset_alone(run_trial, shapes, task, model):
    data = shapes(task)
    before = tree(data if data.is_dir() else data.parent)
    plain = run_trial(BASE, data, model=f"{model}.yaml", optimizer="AdamW")
    assert plain.ok, plain.message
    assert plain.images_per_second > 0 and plain.val_seconds > 0 and plain.gap_seconds > 0
    assert 0 < plain.wait_share < 1 and plain.peak_ram_bytes > 100 << 20
    assert plain.epoch_seconds == pytest.approx(96 / plain.images_per_second + plain.val_seconds + plain.gap_seconds)
    tuned = replace(BASE, workers=1, cache="disk", threads=2, channels_last=True, allocator="glibc", staged=True)
    stress_test = run_trial(tuned, data, purpose="soak", model=f"{model}.yaml", optimizer="AdamW")
    assert stress_test.ok, stress_test.message
    assert stress_test.effective == tuned
    assert tree(data if data.is_dir() else data.parent) == before


@pytest.mark.parametrize("model", ["yolov5n", "yolov8n", "yolov9t", "yolo26n", "rtdetr-l"])
@pytest.mark.thorough
def test_each_family_runs(run_trial, tmp_path, model):
    if model == "yolo26n" and "yolo26.yaml" not in installed.bundled("models"):
        pytest.skip("this Ultralytics release has no YOLO26")
    data = generate(tmp_path, train=8, val=2, width=96)
    imgsz = 128 if model == "rtdetr-l" else 64
    trial = run_trial(Settings(batch=2), data, model=f"{model}.yaml", imgsz=imgsz, optimizer="AdamW")
    assert trial.ok, trial.message


@pytest.mark.parametrize(
    ("asked", "message"), [({"workers": 2}, "workers=2 ran as 0"), ({"amp": "bf16"}, "amp=bf16 ran as off")]
)
def test_what_plain_ultralytics_ignores_on_a_cpu_does_not_count(run_trial, asked, message):
    trial = run_trial(replace(BASE, **asked), stock=True)
    assert (trial.status, trial.message, trial.images_per_second) == ("altered", message, None)


def test_plain_ultralytics_picks_its_own_threads_and_no_channels_last(run_trial):
    trial = run_trial(replace(BASE, threads=9, channels_last=True), stock=True)
    assert trial.status == "altered"
    assert (trial.effective.threads, trial.effective.channels_last) == (probe_machine().cpu.stock_threads, False)


def test_the_launcher_lifts_the_cap_on_workers(run_trial):
    workers = min(os.cpu_count() + 1, 13)  # the dataset has 12 batches, which is the other cap
    trial = run_trial(replace(BASE, workers=workers, val_workers=0))
    assert trial.effective.workers == workers


def test_shared_memory_is_measured(run_trial):
    """It is read for the whole machine, so this takes far more than the tests beside it can free meanwhile."""
    if (probe_machine().shm.free_bytes or 0) < 1 << 30:
        pytest.skip("/dev/shm is too small")
    assert run_trial(BASE, trainer="Shares").peak_shm_bytes > 128 << 20


def test_a_cache_that_declines_itself_does_not_count(run_trial):
    trial = run_trial(replace(BASE, cache="ram"), trainer="NoRoomForCache")
    assert trial.effective.cache == "none"
    assert trial.status == "altered"


def test_compile_without_a_compiler_does_not_count(run_trial):
    trial = run_trial(replace(BASE, compile=True), trainer="NoCompiler")
    assert trial.status in {"altered", "crash"}


def test_a_slow_first_step_does_not_cut_the_window_to_one_step(run_trial):
    assert run_trial(BASE, trainer="SlowStep", options=Options(window=0.9)).steps > 1


def test_a_full_garbage_collection_is_not_charged_to_every_epoch(run_trial):
    trial = run_trial(BASE, trainer="Litters")
    assert trial.ok and trial.gap_seconds > 0, trial.message


def test_a_short_job_still_has_mosaic_until_its_stress_test_closes_it(witness):
    assert {step["mosaic"] for step in witness(BASE, epochs=11)} == {True}
    assert {step["mosaic"] for step in witness(BASE, epochs=10)} == {False}
    stress_tested = [step["mosaic"] for step in witness(BASE, purpose="soak")]
    assert stress_tested[0] and not stress_tested[-1]


def test_the_optimizer_is_the_full_jobs_choice(witness):
    """96 images are two iterations an epoch, and `auto` changes at 10,000."""
    short, long = witness(BASE, epochs=5000)[0], witness(BASE, epochs=5001)[0]
    assert (short["lr"], long["lr"]) == (pytest.approx(0.001429), 0.01)
    assert short["decay"] == pytest.approx(0.0005)


def test_a_sample_does_not_act_as_a_cache_unless_the_dataset_would(witness, tmp_path):
    first = witness(Settings(batch=4), data=generate(tmp_path / "large", train=400, val=4, width=48))[0]
    assert (first["length"], first["held"]) == (400, 4)
    assert witness(Settings(batch=16))[0]["held"] == 95


def test_a_trial_has_the_seconds_of_one_optimizer_step(run_trial):
    assert run_trial(BASE, trainer="SlowOptimizer").optimizer_seconds >= 0.2


def test_a_stress_tests_price_covers_the_optimizer_steps_of_its_check(run_trial, tmp_path):
    def steps(settings):
        (file := tmp_path / "seen.jsonl").write_text("")
        fewest_steps = Options(window=0.001)
        trial = run_trial(
            settings, trainer="CountsOptimizerSteps", purpose="soak", options=fewest_steps, source=str(file)
        )
        assert trial.ok, trial.message
        return file.read_text().count("stepped")

    checked = replace(BASE, channels_last=True)
    assert steps(checked) - steps(BASE) == further_optimizer_steps(checked) - further_optimizer_steps(BASE) > 0


def test_channels_last_works_with_a_long_jobs_optimizer(run_trial):
    trial = run_trial(replace(BASE, channels_last=True), epochs=9000)
    assert "MuSGD fails" in trial.accelerations[0].reason if features.musgd_needs_the_usual_layout() else trial.ok


def test_bf16_covers_the_network_and_not_the_loss(witness):
    last = witness(replace(BASE, amp="bf16"))[-1]
    assert (last["network"], last["loss"]) == ("torch.bfloat16", "torch.float32")


def test_loader_knobs_reach_both_pools(witness):
    assert witness(replace(BASE, workers=1))[0]["val"][1] == 16
    step = witness(replace(BASE, workers=1, prefetch=1, val_workers=0, val_batch=4))[0]
    assert (step["prefetch"], step["val"]) == (1, [0, 4])


def test_two_ranks_hold_the_same_weights_on_cores_of_their_own(witness):
    seen = witness(Settings(batch=16, ranks=2, threads=1, channels_last=True, pin=True))
    weights = [[line["weights"] for line in seen if line.get("rank") == rank] for rank in (0, 1)]
    assert weights[0] == weights[1] and len(set(weights[0])) > 1
    assert len({tuple(line["cores"]) for line in seen if "cores" in line}) == min(2, len(probe_machine().cpu.affinity))


def test_the_other_ranks_build_their_caches_after_the_first():
    report = TrialReport(Settings(cache="ram"), Window(1, 1, 1.0), cache_per_image=0.05)
    assert [of_all_ranks([report] * ranks).cache_per_image for ranks in (1, 2, 4)] == [0.05, 0.1, 0.1]


def test_a_gpus_set_up_has_each_validation_shape_twice():
    """Once in the first epoch, and once for the fused model at the end."""
    context, request = healthy(dataset__val_images=96), Request(Settings(device="0"), True)
    report = TrialReport(request.settings, Window(1, 1, 1.0), validation=Validation(0.0))
    assert projected(context, request, Trial(request.settings, "ok", 1), report, 0, 1.6).setup_seconds == 2 * 3 * 1.6


def test_a_jpeg_with_trailing_bytes_is_not_rewritten(run_trial, own_data):
    for image in (own_data.parent / "images").rglob("*.jpg"):
        image.write_bytes(image.read_bytes() + b"trailing")
    before = tree(own_data.parent)
    assert run_trial(BASE, own_data).ok
    assert tree(own_data.parent) == before


def test_a_users_stale_npy_files_are_neither_rewritten_nor_deleted(run_trial, own_data):
    for image in (own_data.parent / "images").rglob("*.jpg"):
        image.with_suffix(".npy").write_bytes(b"not an array")
    before = tree(own_data.parent)
    assert run_trial(BASE, own_data).ok
    assert tree(own_data.parent) == before

"""Checks that need a CUDA GPU: `pytest -m gpu`. They use no network."""

import json
from dataclasses import replace

import pytest

import yolotune
from benchmarks import operators, real
from tests.support import YOLOTUNE, run, tiny
from yolotune.dataset.demo import generate
from yolotune.domain.job import DENSE_TASKS, TASKS
from yolotune.domain.settings import Settings
from yolotune.probe import probe_machine
from yolotune.probe.software import probe_software

MACHINE = probe_machine()
BASE = Settings(workers=2, amp="fp16" if all(gpu.fp16 for gpu in MACHINE.gpus) else "off", device="0")
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not MACHINE.gpus, reason="there is no CUDA GPU")]


def test_nvml_and_cuda_agree_on_each_gpu():
    from yolotune.probe.gpu import in_cuda_order
    from yolotune.training.device import cuda_devices

    merged = in_cuda_order(cuda_devices(), MACHINE.gpus, MACHINE.memory)
    assert [gpu.uuid for gpu in merged] == [gpu.uuid for gpu in MACHINE.gpus] and all(gpu.free_bytes for gpu in merged)


@pytest.mark.parametrize(
    "change",
    [
        {},
        {"amp": "off", "tf32": True},
        {"amp": "bf16"},
        {"channels_last": True},
        {"allocator": "expandable", "cudnn_benchmark": True},
        {"pin": True, "prefetch": 2},
        {"allocator": "glibc"},
    ],
    ids=str,
)
def test_each_knob_takes_effect(run_trial, change):
    if change.get("amp") == "bf16" and not (MACHINE.gpus[0].bf16 and "bf16" in probe_software().features):
        pytest.skip("no bf16 on this card or release")
    trial = run_trial(replace(BASE, **change), model="yolo11n.yaml", imgsz=320)
    assert trial.ok, trial.message
    assert trial.peak_gpu_bytes > 50 << 20


@pytest.mark.parametrize("task", TASKS)
def test_each_task_passes_a_stress_test(run_trial, shapes, task, tmp_path):
    suffix = {"detect": "", "segment": "-seg", "classify": "-cls"}.get(task, f"-{task}")
    model = tiny(task, tmp_path) if task in DENSE_TASKS else f"yolo11n{suffix}.yaml"
    trial = run_trial(BASE, shapes(task), purpose="soak", model=model, imgsz=128)
    assert trial.ok, trial.message
    assert trial.val_seconds > 0


def test_autobatch_reports_the_batch_that_it_chose(run_trial):
    trial = run_trial(replace(BASE, batch=-1, workers=0), stock=True, model="yolo11n.yaml", imgsz=320, batch=-1)
    assert trial.status == "altered", trial.message
    assert trial.effective.batch > 1


def test_a_real_oom_is_named_and_not_halved(run_trial):
    cramped = replace(MACHINE, gpus=(replace(MACHINE.gpus[0], free_bytes=2 << 30),))
    assert run_trial(replace(BASE, batch=32), machine=cramped, model="yolo11n.yaml", imgsz=1280).status == "gpu_oom"


@pytest.mark.parametrize("device", ["0", "0,1"])
def test_a_sweep_samples_the_gpu_and_its_plan_trains(tmp_path, device):
    if len(MACHINE.gpus) <= int(device[-1]):
        pytest.skip("there is only one GPU")
    data = generate(tmp_path / "data", train=512)
    words = ["--model", "yolo11n.yaml", "--imgsz", "320", "--device", device, "--preset", "smoke", "--budget", "100s"]
    result = json.loads(run("sweep", data, *words, "--json", cwd=tmp_path).stdout)
    assert result["plan"]["soaked"] and result["trials"][0]["telemetry"]["memory_bytes"]
    assert result["trials"][0]["steps"] > 2
    assert not (tmp_path / "weights").exists()
    assert (
        len(real.train([*YOLOTUNE, "train", tmp_path / "yolotune.plan.yaml", "epochs=2"], tmp_path, "plan").rows) == 2
    )


def test_a_warm_process_changes_precision_batch_and_workers_and_forgets_its_peak(warm_trials):
    measure = warm_trials(model="yolo11n.yaml", imgsz=320)
    changes = ({"batch": 64, "amp": "off"}, {"batch": 64}, {"batch": 8}, {"batch": 8, "workers": 4})
    trials = [measure(BASE.but(**change)) for change in changes]
    assert [trial.status for trial in trials] == ["ok"] * 4 and trials[-1].rebuilt == "loader"
    assert trials[2].peak_gpu_bytes < trials[0].peak_gpu_bytes / 2


def test_a_plan_with_cudas_own_knobs_passes_verify(plan):
    file = plan(
        train={"model": "yolo11n.yaml", "imgsz": 160},
        **BASE.but(cudnn_benchmark=True, allocator="expandable").as_dict() | {"accelerations": []},
    )
    checks = yolotune.verify(file).checks
    assert checks and all(check.passed for check in checks), checks


@pytest.mark.parametrize("amp", ["fp16", "off"])
@pytest.mark.parametrize("model", ["yolo11n", "yolo26n", "yolo26n-seg", "yolo26n-pose", "yolo26n-obb", "yolo26n-cls"])
def test_graphs_pass_verify(plan, shapes, model, amp):
    job = {"model": f"{model}.yaml", "data": str(shapes(operators.task_of(model))), "imgsz": 160, "device": "0"}
    checks = yolotune.verify(plan(train=job, device="0", amp=amp, accelerations=list(operators.ALL))).checks
    assert {check.name for check in checks if check.passed} >= {*operators.ALL, "gradients", "weights"}, checks


@pytest.mark.parametrize("optimizer", ["SGD", "MuSGD", "AdamW"])
def test_with_graphs_cuda_reports_no_wait(shapes, tmp_path, optimizer):
    job = {"device": "0", "optimizer": optimizer}
    plain, ours = (operators.count("yolo26n.yaml", shapes(), tmp_path, each, **job) for each in ((), operators.ALL))
    assert operators.steady(plain)[1] > 10 and operators.steady(ours)[1] == 0, ours[-2]


@pytest.mark.parametrize("model", ["yolo11n", "yolo11n-seg", "yolo11n-obb", "yolo26n-pose"])
def test_what_feeds_the_gpu_passes_verify_and_trains(plan, shapes, tmp_path, model):
    names = ["augment", "image_cache", "validation", "checkpoint"]
    job = {"model": f"{model}.yaml", "data": str(shapes(operators.task_of(model))), "imgsz": 160, "device": "0"}
    file = plan(
        train=job | {"batch": 4, "epochs": 3, "conf": 1e-6}, **BASE.as_dict() | {"accelerations": names, "batch": 4}
    )
    checks = yolotune.verify(file).checks
    assert {check.name for check in checks if check.passed} >= {*names, "pixels", "metrics"}, checks
    said = run("train", file, cwd=tmp_path).stderr
    assert said.count("fell back for 0") == 4, said

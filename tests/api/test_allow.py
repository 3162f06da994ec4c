"""`--allow` says what may change, and nothing changes unasked or unconfirmed."""

import dataclasses
import json
import shlex
from pathlib import Path

import pytest
import torch
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

import yolotune
from benchmarks.synthetic import Synthetic
from tests import forked
from tests.support import TINY, healthy, swept
from tests.users import home, plan_with, tune_and_confirm, tune_briefly
from yolotune import knobs
from yolotune.advice import levels, untimed
from yolotune.dataset.demo import generate
from yolotune.domain.options import LEVELS, Options
from yolotune.domain.result import Measured, Plan
from yolotune.domain.settings import Settings
from yolotune.inputs.resolve import limited, resolve
from yolotune.store import plans
from yolotune.tuning.search.space import Space, baseline_settings, usable_candidates

trains = pytest.mark.trainer
CALL = "data='data/data.yaml', imgsz=64, epochs=1, plots=False, project=os.path.abspath('runs')"
MAY_CHANGE = {
    "nothing": {"accelerations", "allocator", "pin"},
    "rounding": {"accelerations", "allocator", "pin", "threads", "channels_last"},
}


def script(folder, *lines):
    (folder / "train.py").write_text("\n".join(("import os, yolotune", "from ultralytics import YOLO", *lines)))
    return "train.py"


def records(folder):
    return [json.loads(file.read_text()) for file in sorted(folder.glob("runs/*/yolotune-run.json"))]


@settings(max_examples=12)
@given(st.integers(0, 999), st.sampled_from(LEVELS[:2]), st.sampled_from(["0", "cpu"]), st.sampled_from([False, "ram"]))
def test_a_sweep_tries_nothing_that_its_level_does_not_admit(seed, allow, device, cache):
    context = healthy(job__device=device, job__args={"cache": cache}, dataset__train_images=2000)
    result = swept(context, Synthetic(seed, context=context).measure, allow=allow)
    assert len(result.trials) > 1
    for tried in (trial.requested for trial in result.trials):
        assert tried.differences(result.baseline.settings).keys() <= MAY_CHANGE[allow]
        assert allow == "rounding" or {*tried.accelerations} <= {
            "image_cache",
            "scan",
            "labels",
            "validation",
            "checkpoint",
        }


def test_an_option_of_its_own_holds_at_any_level():
    options = Options(
        allow="nothing", large_batch=True, nondeterministic=True, candidates={"val_every": (3,), "workers": (2,)}
    )
    options = usable_candidates(context := healthy(), options)[0]
    moved = {
        knob.name for knob, _ in Space(context, options, False).neighbours(baseline_settings(context).but(val_every=3))
    }
    assert moved == {"batch", "deterministic", "accelerations", "allocator"} and [*options.candidates] == ["val_every"]


@pytest.mark.parametrize("device", ["0", "cpu"])
def test_the_users_full_precision_is_kept_unless_others_are_listed(device):
    context = healthy(job__args={"amp": False}, job__device=device, machine__cpu__bf16=True)
    assert {trial.requested.amp for trial in swept(context).trials} == {"off"}
    listed = usable_candidates(context, Options(candidates={"amp": ("off", "bf16")}))[0].candidates
    assert {trial.requested.amp for trial in swept(context, candidates=listed).trials} == {"off", "bf16"}


def test_ultralytics_own_bf16_loss_runs_only_for_those_who_ask_for_it():
    settings = Settings(device="0", amp="bf16")
    ours, theirs = healthy(), healthy(job__args={"amp": "bf16"})
    assert (knobs.is_stock(ours, settings), knobs.knob_args(settings, ours.job)["amp"]) == (False, False)
    assert (knobs.is_stock(theirs, settings), knobs.knob_args(settings, theirs.job)["amp"]) == (True, "bf16")
    assert resolve(Plan({}, settings), {}).plan.train["amp"] is False


def test_cudnn_times_its_kernels_only_in_a_run_that_need_not_repeat():
    space, start = Space(healthy(), Options(), False), baseline_settings(healthy())
    assert not any(moved.cudnn_benchmark or not moved.deterministic for _, moved in space.neighbours(start))
    assert space.values("cudnn_benchmark", free := start.but(deterministic=False)) == [False, True]
    assert not space.move(free.but(cudnn_benchmark=True), "deterministic", True).cudnn_benchmark


@trains
def test_autobatch_chooses_before_cudnn_times_its_kernels(plan):
    from ultralytics import YOLO

    model, seen = YOLO(TINY), []
    for event in ("on_pretrain_routine_end", "on_train_start"):
        model.add_callback(event, lambda trainer: seen.append(torch.backends.cudnn.benchmark))
    yolotune.train(plan(train={"epochs": 1}, cudnn_benchmark=True), model)
    assert [*seen, torch.backends.cudnn.benchmark] == [False, True, False]


@pytest.mark.parametrize("job", [{"job__task": "classify"}, {"job__model": "rtdetr-l.pt"}])
def test_a_loss_that_is_a_mean_keeps_its_batch(job):
    assert {trial.requested.batch for trial in swept(healthy(job__args={"batch": 8, "nbs": 16}, **job)).trials} == {8}


@trains
def test_cpu_ranks_keep_the_size_of_a_mean_losses_update(plan, tmp_path):
    def moved(ranks):
        job = {
            "data": str(data),
            "model": "yolo11n-cls.yaml",
            "epochs": 1,
            "optimizer": "SGD",
            "nbs": 16,
            "name": f"r{ranks}",
        }
        file = plan("NotesItsGradient", job | {"warmup_epochs": 0}, ranks=ranks, threads=1)
        forked.yolotune(home(tmp_path / f"home{ranks}"), "train", file)
        return float((tmp_path / f"runs/r{ranks}/gradient").read_text())

    data = generate(tmp_path / "classes", "classify", 16, 4, 96)
    for image in sorted(data.glob("train/*/*"))[:-1]:  # nearly all in one class, so that both halves pull one way
        image.rename(min(data.glob("train/*")) / f"{image.parent.name}-{image.name}")
    assert moved(2) / moved(1) == pytest.approx(1, abs=0.2)


def test_untimed_settings_do_not_depend_on_the_load_and_name_their_effect():
    context = healthy()
    small = type(context.machine.cpu)(4, 4, physical=4)
    context = type(context)(type(context.machine)(small, context.machine.memory), context.job)
    assert [untimed.settings(context, level).threads for level in LEVELS] == [None, 4, 4]
    (effect,) = knobs.effects_on_learning(context, Settings(), Settings(threads=4))
    assert "rounded differently" in effect
    on_a_gpu = untimed.settings(healthy(), "rounding")
    assert (on_a_gpu.batch, on_a_gpu.accelerations) == (
        16,
        ("image_cache", "scan", "labels", "validation", "checkpoint"),
    )


def test_a_clearly_faster_level_is_named_as_an_estimate():
    assert "With --allow rounding, tuning could gain an estimated" in levels.hint(healthy(), "nothing", {})
    assert levels.hint(healthy(), "settings", {}) is None
    assert levels.hint(healthy(job__args={"batch": 64}, parameters=60_000_000), "rounding", {}) is None


def test_a_level_takes_a_plan_and_a_config_back_to_the_users_own_values():
    result = swept(healthy(job__args={"batch": 8, "workers": 2}))
    assert result.plan.settings.batch > 8
    plan, config = (
        plans.plan_of(result),
        Plan({"batch": 64, "amp": False, "lr0": 0.1}, measured=Measured(own={"batch": 8})),
    )
    kept = limited(plan, resolve(plan, {}), "rounding")
    assert (kept.plan.train["batch"], kept.plan.settings.batch, kept.plan.settings.workers) == (8, 8, 2)
    assert kept.remarks[0].startswith("Not applied, as --allow is rounding: workers=")
    assert limited(config, resolve(config, {}), "nothing").plan.train == {"batch": 8, "lr0": 0.1}
    assert limited(plan, resolve(plan, {}), "settings") == resolve(plan, {})


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (("run", "--allow", "everything", "a.py"), "'everything' is not a value of --allow"),
        (("train", "data=a.yaml", "--allow", ""), "'' is not a value of --allow"),
        (("sweep", "--demo", "--allow", "rounding", "--batch", "8,16"), "--allow rounding keeps your own batch"),
    ],
)
def test_a_bad_level_is_exit_2(cli, words, cause):
    Path("a.py").touch()
    assert (printed := cli(*words)).code == 2 and cause in printed.err


@trains
@pytest.mark.parametrize("start", ["run", "enable", "train"])
def test_by_default_a_tuned_job_keeps_its_batch_and_precision(tmp_path, start):
    folder = home(tmp_path / "user")
    name = script(folder, *["yolotune.enable(budget='9m')"] * (start == "enable"), f"YOLO('tiny.yaml').train({CALL})")
    job = (
        "data=data/data.yaml",
        "model=tiny.yaml",
        "imgsz=64",
        "epochs=1",
        f"project={folder / 'runs'}",
        "plots=False",
    )
    words = {
        "run": ("run", "--budget", "9m", name),
        "enable": ("run", name),
        "train": ("train", *job, "--budget", "9m"),
    }
    assert forked.yolotune(folder, *words[start], first=tune_and_confirm).said[0].startswith("Timing this job")
    (record,) = records(folder)
    assert record["allow"] == "rounding" and record["changed"].keys() <= MAY_CHANGE["rounding"]


@trains
def test_an_unconfirmed_plan_is_not_applied(tmp_path):
    folder = home(tmp_path / "user")
    words = "run", "--budget", "9m", "--allow", "settings", script(folder, f"YOLO('tiny.yaml').train({CALL})")
    said = forked.yolotune(folder, *words, first=tune_without_confirming).said
    assert "was not confirmed in time" in said[1] and "batch" not in records(folder)[0]["changed"]


def tune_without_confirming():
    tune_briefly(verdict="unconfirmed")


@trains
def test_all_trainings_of_a_script_get_one_plan_and_keep_what_they_compare(tmp_path):
    folder = home(tmp_path / "user")
    lines = (
        f"def arm(**args): YOLO('tiny.yaml').train({CALL}, **args)",
        "import multiprocessing as m",
        "for args in (dict(name='a'), dict(name='b', fliplr=0)):",
        "    p = m.Process(target=arm, kwargs=args); p.start(); p.join()",
        "arm(name='c', batch=4); arm(name='d', mosaic=0)",
    )
    said = forked.yolotune(
        folder, "run", "--budget", "9m", "--allow", "settings", script(folder, *lines), first=tune_and_confirm
    ).said
    assert sum(line.startswith("Timing this job") for line in said) == 1
    batches = [yaml.safe_load((folder / "runs" / name / "args.yaml").read_text())["batch"] for name in "abcd"]
    assert batches == [8, 8, 4, 8] and records(folder)[1]["changed"] == {"batch": {"from": 16, "to": 8}}

    forked.yolotune(folder, "cache", "--clear")
    pin = shlex.split(next(line for line in said if line.startswith("To pin")).partition(": yolotune ")[2])
    script(folder, f"YOLO('tiny.yaml').train({CALL}, name='e')")
    assert "Changed: batch=8 (was 16)." in forked.yolotune(folder, *pin).said


@trains
def test_a_given_plan_is_consent_but_for_the_scripts_own_full_precision(tmp_path):
    folder = home(tmp_path / "user")
    name = script(
        folder, f"YOLO('tiny.yaml').train({CALL}, name='a')", f"YOLO('tiny.yaml').train({CALL}, name='b', amp=False)"
    )
    plan = plan_with(folder, amp="bf16", batch=8, channels_last=True)
    forked.yolotune(folder, "run", "--plan", plan, name)
    assert [sorted(record["changed"]) for record in records(folder)] == [
        ["amp", "batch", "channels_last"],
        ["batch", "channels_last"],
    ]
    assert records(folder)[0]["changed"]["amp"] == {"from": "off", "to": "bf16"}
    said = forked.yolotune(folder, "run", "--plan", plan, "--allow", "rounding", name).said
    assert (
        said[0].startswith("Not applied, as --allow is rounding: batch=8") and said[1] == "Changed: channels_last=True."
    )


@trains
def test_a_runs_folder_tells_bf16_from_fp32_and_what_fell_back(plan, tmp_path):
    yolotune.train(plan(train={"cache": "ram"}, amp="bf16", accelerations=["image_cache"]))
    yolotune.train(plan(amp="bf16"), name="b", allow="rounding")
    ours, kept = records(tmp_path)
    assert ours["changed"]["amp"]["to"] == "bf16" and [*ours["turned_off"]] == ["image_cache"]
    assert (kept["allow"], kept["changed"], kept["settings"]["amp"]) == ("rounding", {}, "off")


@trains
def test_a_stored_plan_is_for_one_level(tmp_path):
    from yolotune.api.run.plan_cache import PlanCache

    context = dataclasses.replace(healthy(), job=dataclasses.replace(healthy().job, model=TINY))
    assert len({PlanCache(context, "", False, level).files.json for level in LEVELS}) == 3


@trains
def test_a_staged_run_is_validated_on_the_source_and_in_its_coordinates(plan, tmp_path):
    from ultralytics import YOLO

    data, model, seen = generate(tmp_path / "large", train=16, val=4, width=400), YOLO(TINY), {}

    def note(trainer):
        seen.update(train=trainer.train_loader.dataset.im_files[0], val=trainer.test_loader.dataset.im_files[0])

    model.add_callback("on_train_start", note)
    yolotune.train(plan(train={"data": str(data), "save_json": True, "conf": 1e-6}, staged=True), model)
    boxes = [each["bbox"] for each in json.loads((tmp_path / "runs/a/predictions.json").read_text())]
    assert [Path(seen[split]).is_relative_to(data.parent) for split in ("train", "val")] == [False, True]
    assert max(left + width for left, _, width, _ in boxes) > 200


def test_without_a_sweep_a_job_gets_what_has_won_on_its_kind_of_hardware():
    def chosen(level="rounding", **changes):
        found = untimed.settings(healthy(machine__gpus=(), **changes), level)
        return found.channels_last, found.allocator

    assert chosen() == (True, "glibc") and chosen("nothing") == (None, "glibc")
    assert chosen(machine__arch="aarch64") == (None, "default")
    assert chosen(machine__memory__available_bytes=2 << 30) == (True, "default")  # which changes no weight


def test_without_a_sweep_a_job_gets_what_only_rounds_from_its_models_last_winner():
    winner = Settings(batch=64, workers=3, device="0", amp="bf16", accelerations=("graph", "loss", "augment"))
    alone, after = (untimed.settings(healthy(), "rounding", each) for each in (None, winner))
    assert after == alone.but(accelerations=("graph", "loss", *alone.accelerations))
    assert untimed.settings(healthy(), "rounding", winner.but(device="cpu")) == alone
    assert "graph" not in untimed.settings(healthy(), "nothing", winner).accelerations

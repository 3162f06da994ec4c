"""A verdict claims only what was measured."""

import re
from dataclasses import replace
from pathlib import Path

import pytest

from benchmarks.synthetic import Flat, Synthetic
from tests.support import ROOT, healthy, run, swept
from yolotune.advice import notes
from yolotune.domain.options import Options
from yolotune.domain.settings import Settings
from yolotune.domain.trial import Costs, Trial
from yolotune.domain.units import GIB
from yolotune.report import words
from yolotune.store.journal import Journal
from yolotune.tuning.search.answer import summarise
from yolotune.tuning.search.ledger import Ledger

CPU = {"machine__gpus": (), "job__imgsz": 160}


@pytest.mark.parametrize("max_pairs", [0, 6])
@pytest.mark.parametrize("seed", range(6))
def test_a_machine_that_has_sped_up_since_yesterday_makes_no_winner(tmp_path, seed, max_pairs):
    context = healthy(**CPU)
    for budget, level in ((90 if max_pairs else 14, 0.26), (600, 0.0)):
        machine = Flat(seed, context=context)
        machine.noise = replace(machine.noise, spread=0.002, drift=0, bites=0, level=level)
        # Yesterday one setting was really faster, so that the journal holds a confirmation.
        measure = Journal(
            tmp_path / "journal", Synthetic(seed, context=context).measure if level and max_pairs else machine.measure
        )
        result = swept(context, measure.measure, budget=budget, max_pairs=max_pairs)
    assert not any(trial.reused for trial in result.trials if trial.purpose == "confirm")
    if max_pairs:
        assert result.plan.verdict != "faster"
    else:
        assert any(trial.reused for trial in result.trials) and result.plan.speedup < 1.02


def test_when_only_the_baseline_is_timed_it_says_so_and_names_a_budget_that_does_more():
    result = swept(context := healthy(**CPU), budget=9)
    said = words.headline(result) + words.gain(result.plan)
    assert "Nothing else was timed" in said and "nothing was faster" not in said and "no gain" not in said
    assert swept(context, budget=60 * int(re.search(r"--budget (\d+)m", said)[1])).plan.verdict == "faster"
    (flat := Flat(1, context=context)).noise.spread = 0.005
    assert words.headline(swept(context, flat.measure)).startswith("Keep your settings")


def test_a_plan_that_measured_slower_is_never_advised():
    advised = 0
    for seed in range(60):
        machine = Flat(seed, context=healthy(**CPU))
        machine.noise.spread, machine.noise.bites = 0.2, 0.3
        result = swept(machine.context, machine.measure, budget=30, max_pairs=0)
        for answer in (result.config, result.plan):
            assert answer.speedup > 1 or answer.settings == result.baseline.settings
            advised += answer.speedup > 1
        assert result.plan.speedup >= result.config.speedup
    assert advised


@pytest.mark.parametrize("budget", [40, 60, 90, 300])
@pytest.mark.parametrize("labels", [50, 50_000])
def test_a_failed_stress_test_rules_out_its_batch_for_config_and_plan(budget, labels):
    context = healthy(machine__gpus=(), job__imgsz=64, dataset__max_labels=labels, job__args={"batch": 64})
    machine = Synthetic(1, context=context)

    def measure(request):
        if request.purpose == "soak" and request.settings.batch > 16:
            return Trial(request.settings, "host_oom", 8.0, "soak")
        return replace(machine.measure(request), peak_ram_bytes=GIB)

    result = swept(context, measure, budget=budget)
    failed = [trial.requested.batch for trial in result.trials if trial.status == "host_oom"]
    assert failed and all(answer.settings.batch < min(failed) for answer in (result.config, result.plan) if answer)
    if labels > 1000:
        assert len(failed) == len(set(failed)) and (budget < 300 or result.config.settings.batch <= 16)


@pytest.mark.parametrize(
    ("compute", "validation", "pause", "limit"),
    [(43, 17, 38, "device"), (30, 17, 53, "checkpoint"), (30, 45, 25, "validation")],
)
def test_the_limiting_stage_is_the_longest(compute, validation, pause, limit):
    ledger = Ledger(context := healthy(), Options(), measure=None)
    rate, costs = context.data.train_images / compute, Costs(compute / context.data.train_images, 0, 0, 0, 0)
    times = {"val_seconds": validation, "gap_seconds": pause, "epoch_seconds": compute + validation + pause}
    ledger.trials = [Trial(Settings(), "ok", 1, images_per_second=rate, wait_share=0, costs=costs, **times)]
    assert summarise(ledger, Settings(), "baseline").limit == limit


def test_a_disk_cache_is_chosen_only_on_request_and_otherwise_its_gain_is_told():
    slow = {"dataset__decode_seconds": 0.08, "dataset__train_images": 200_000, "machine__cpu__usable": 4}
    unasked = swept(healthy(**slow))
    assert "disk" not in {trial.requested.cache for trial in unasked.trials}
    assert re.search(r"cache=disk would make the config an estimated \d", " ".join(notes.on_result(unasked)))
    listed, used = (
        swept(healthy(**slow), candidates={"cache": ("none", "disk")}),
        swept(healthy(**slow, job__args={"cache": "disk"})),
    )
    assert listed.config.settings.cache == used.config.settings.cache == "disk"


def test_a_job_with_a_time_limit_lasts_that_long_and_gains_epochs():
    result = swept(healthy(**CPU, job__args={"time": 8}, job__epochs=1))
    assert [round(a.job_seconds / 3600, 1) for a in (result.baseline, result.config, result.plan)] == [8.0] * 3
    assert result.plan.epochs > 1.2 * result.baseline.epochs and "epochs in place of" in words.headline(result)


def test_doctor_goes_by_metadata_and_a_real_import(tmp_path):
    def findings(version, needs):
        (info := tmp_path / version / "torchvision-9.9.dist-info").mkdir(parents=True)
        (info / "METADATA").write_text(f"Name: torchvision\nVersion: {version}\nRequires-Dist: {needs}\n")
        (package := info.with_name("torchvision")).mkdir()
        (package / "version.py").write_text(f"__version__ = '{version}'")
        (package / "__init__.py").write_text("class ops:\n    nms = print")
        return run("doctor", cwd=info.parent).stdout

    assert "torchvision-mismatch" not in findings("0.2.0", "torch>=2.0")
    assert "warning [torchvision-mismatch]" in findings("0.3.0", "torch==1.1.0")


def test_the_readme_qualifies_its_gpu_figure():
    row = next(
        line for line in Path(ROOT / "README.md").read_text().splitlines() if line.startswith("|") and "H100" in line
    )
    assert "projected" in row and "`batch=-1` read 4.5×" in row

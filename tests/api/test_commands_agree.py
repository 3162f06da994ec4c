"""The commands give one account of a job, and what they advise exists."""

import ast
import json
import re
from pathlib import Path

import pytest
import typer.main

import yolotune
from tests.support import ROOT, TINY, quick_sweep
from yolotune.cli.app import app
from yolotune.domain.settings import MAIN_KNOBS


def advised_commands():
    for file in (ROOT / "src").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                yield from re.findall(r"`yolotune (\w[^`]*)`", node.value)


def test_each_command_that_a_message_names_takes_the_options_that_it_names():
    commands, found = typer.main.get_command(app).commands, set(advised_commands())
    assert len(found) > 10
    for name, *words in map(str.split, found):
        options = {option for parameter in commands[name].params for option in parameter.opts}
        assert {word for word in words if word.startswith("--")} <= options, (name, words)


@pytest.mark.parametrize("command", ["recommend", "doctor", "estimate", "sweep"])
def test_the_demo_is_advised_with_the_command_that_has_it(cli, command):
    assert re.findall(r"\S+ --demo", cli(command, "nowhere.yaml").err) == ["sweep --demo"]


@pytest.mark.trainer
def test_a_real_sweep_times_each_listed_value_alone_and_recommend_then_gives_its_config(cli, own_data):
    lists = ("--workers", "0,1", "--batch", "8,16", "--cache", "none,ram")
    swept = json.loads(cli(*quick_sweep(own_data, *lists)).out)
    timed = [trial for trial in swept["trials"] if trial["status"] == "ok" and trial["purpose"] == "screen"]
    rows = {(row["name"], row["value"]): row for row in swept["knobs"]}
    for name, value in (("workers", 1), ("batch", 8), ("cache", "ram")):
        against = rows[name, value]["against"]
        assert against[name] != value
        assert all(each in [trial["requested"] for trial in timed] for each in (against, against | {name: value}))
    assert min(trial["steps"] for trial in timed) >= 2

    job = {"model": TINY, "imgsz": 64, "device": "cpu"}
    advice, config = yolotune.recommend(own_data, **job, args={"name": "other"}), swept["config"]
    assert not advice.estimate and "Timed alone" in advice.reasons["batch"]
    assert all(advice.settings.get(name) == config["settings"][name] for name in MAIN_KNOBS)
    assert advice.job_seconds[0] < config["job_seconds"] < advice.job_seconds[1]
    other = yolotune.recommend(own_data, **job, args={"mosaic": 0.5})
    assert other.estimate and "scaled from" in other.basis


@pytest.mark.trainer
@pytest.mark.parametrize("given", ["a plan", "arguments"])
def test_a_device_that_cannot_be_timed_goes_to_ultralytics(cli, plan, own_data, given):
    words = [plan(threads=2)] if given == "a plan" else [f"data={own_data}", f"model={TINY}"]
    said = cli("train", *words, "device=xpu:0").err
    assert re.search("Invalid (XPU|CUDA)", said)  # Ultralytics' own, as there is none here; older releases know no XPU
    refused = cli("sweep", own_data, "--model", TINY, "--device", "npu:0")
    assert refused.code == 2 and "yolotune train" in refused.err


def test_quoted_numbers_in_a_plan_are_numbers(cli, plan):
    clean = cli("export", plan(train={"imgsz": 64, "epochs": 3, "val": False}), "--to", "python")
    quoted = cli("export", plan(train={"imgsz": "64", "epochs": " 3", "val": "False"}), "--to", "python")
    assert clean.code == 0 and quoted.out == clean.out
    assert cli("export", plan(train={"imgsz": "large"}), "--to", "python").code == 2


@pytest.mark.parametrize("levels, code", [(20, "is not an argument"), (3000, "nests deeper")])
def test_depth_through_aliases_counts(cli, levels, code):
    chain = "".join(f"a{level + 1}: &a{level + 1} [*a{level}]\n" for level in range(levels))
    Path("a.yaml").write_text(f"a0: &a0 [1]\n{chain}")
    assert code in cli("export", "a.yaml", "--to", "yolo").err

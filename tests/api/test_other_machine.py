"""`recommend`, `estimate` and `export` for a machine that is not this one."""

import json
import os
import re
import shlex
from pathlib import Path

import pytest
import yaml

from tests.support import card, healthy, run, swept, tree
from yolotune.domain import records
from yolotune.inputs import installed
from yolotune.report.files import Outputs

THERE = "/mnt/their data/data.yaml"


@pytest.fixture
def box(cli):
    """The `probe --json` of a box with two cards, as PowerShell's `>` saves it."""
    machine = healthy(machine__gpus=(card(0, name="NVIDIA RTX A6000"), card(1, name="NVIDIA RTX A6000"))).machine
    Path("box.json").write_text(records.to_json(machine), encoding="utf-16")
    return "box.json"


def exported(cli, config, form, *words):
    if isinstance(config, dict):
        Path("own.yaml").write_text(yaml.safe_dump({"model": "yolo11n.pt", "data": "/d/data.yaml"} | config))
    printed = cli("export", "own.yaml" if isinstance(config, dict) else config, "--to", form, *words)
    assert printed.code == 0, printed.err
    return printed.out


def test_recommend_takes_a_probe_and_the_path_there(cli, box, shapes):
    advice = json.loads(
        cli("recommend", shapes(), "--machine", box, "--data-there", THERE, "--json", "--out", "a.yaml").out
    )
    assert (advice["machine"]["cpu"]["usable"], advice["estimate"]) == (16, True) and "--gpus 2" in advice["notes"][0]
    assert "RTX A6000" in advice["basis"] and yaml.safe_load(Path("a.yaml").read_text())["data"] == THERE
    both = json.loads(cli("recommend", "--machine", box, "--gpus", 2, "--json").out)
    assert both["settings"]["ranks"] == 2 and cli("recommend", "--machine", box, "--gpus", 3).code == 2


@pytest.mark.parametrize(
    "text, cause",
    [
        ("RTX 4090", "not valid JSON"),
        ('{"trials": []}', "does not describe"),
        ("[]", "does not describe"),
        (None, "Cannot read"),
    ],
)
def test_a_wrong_description_names_its_cause_and_the_command_that_makes_one(cli, text, cause):
    if text:
        Path("box.json").write_text(text)
    printed = cli("recommend", "--machine", "box.json")
    assert printed.code == 2 and cause in printed.err and "yolotune probe --json" in printed.err


@pytest.mark.parametrize("name, gib", [("A10G", 22), ("Tesla P100-PCIE-16GB", 16), ("RTX A6000", 48)])
def test_common_cloud_cards_are_known(cli, name, gib):
    (gpu,) = json.loads(cli("recommend", "--gpu", name, "--json").out)["machine"]["gpus"]
    assert gpu["name"] in name and gpu["total_bytes"] == gib << 30


def test_a_card_alone_says_whose_cores_it_assumes(cli):
    assert "this machine's cores and RAM" in cli("recommend", "--gpu", "T4").out
    assert "this machine" not in cli("recommend", "--gpu", "T4", "--cpus", 8, "--ram", "32G").out


@pytest.mark.parametrize("words", [("--gpu", "RTX 4090", "--cpus", 2), ("--gpu", "A100", "--gpus", 4, "--cpus", 8)])
def test_too_few_cores_for_the_gpu_are_named_as_the_limit(cli, words):
    advice = json.loads(cli("recommend", *words, "--ram", "64G", "--json").out)
    needed, given = map(
        int, re.search(r"(\d+) for each GPU would keep up, but .* only (\d+)", advice["reasons"]["workers"]).groups()
    )
    assert needed > given == advice["settings"]["workers"] and advice["notes"][0].startswith("The loader is the limit")
    assert not json.loads(cli("recommend", *words[:-1], 128, "--ram", "512G", "--json").out)["notes"]


def test_estimate_times_nothing_for_another_machine_and_agrees_with_recommend(cli, box, shapes):
    job, before = (shapes(), "--machine", box, "--data-there", THERE, "--imgsz", 1280), tree(shapes().parent)
    printed = json.loads(cli("estimate", *job, "--model", "yolo11n.pt,yolo11x.pt", "--json").out)
    small, large = printed["jobs"]
    assert printed["estimate"] and tree(shapes().parent) == before
    assert small["baseline"]["job_seconds"] < large["plan"]["job_seconds"] and large["baseline"]["status"] == "gpu_oom"
    assert (
        large["plan"]["settings"]
        == json.loads(cli("recommend", *job, "--model", "yolo11x.pt", "--json").out)["settings"]
    )
    assert {f"data={THERE}", f"batch={large['plan']['settings']['batch']}"} <= set(shlex.split(large["command"]))
    assert "these are estimates" in cli("estimate", *job).out


@pytest.mark.parametrize(
    "device, gpus", [(0, "0"), ("cuda:1", "1"), ([0, 1], "0,1"), (-1, "0"), (None, "0"), ("cpu", None), ("mps", None)]
)
def test_a_script_asks_for_the_gpus_of_a_config_written_by_hand(cli, device, gpus, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    docker, slurm = (exported(cli, {"device": device}, form) for form in ("docker", "slurm"))
    assert (f'--gpus="device={gpus}"' in docker) == (":latest-cpu" not in docker) == bool(gpus)
    assert re.findall(r"--gres=gpu:(\d)", slurm) == ([str(gpus.count(",") + 1)] if gpus else [])


def test_a_recommended_config_exports_with_its_gpu_and_its_memory(cli, shapes):
    assert cli("recommend", shapes(), "--gpu", "T4", "--cpus", 6, "--ram", "32G", "--out", "a.yaml").code == 0
    docker, slurm = (exported(cli, "a.yaml", form, "--data-there", THERE) for form in ("docker", "slurm"))
    assert "--gpus=" in docker and "--cpus=6" in docker and "source=/mnt/their data" in docker
    assert "--gres=gpu:1" in slurm and "--mem=" in slurm and shlex.quote(f"data={THERE}") in slurm


def test_a_laptops_plan_is_estimated_anew_for_the_box(cli, box):
    Outputs.beside(Path("a.yaml")).write(swept(healthy(machine__gpus=(), job__imgsz=160, job__args={"lr0": 0.02})))
    script = exported(cli, "a.plan.yaml", "slurm", "--machine", box, "--data-there", THERE, "batch=32")
    words = shlex.split(script.splitlines()[-4])
    assert "not measured" in script and "--gres=gpu:1" in script and "--cpus-per-task=16" in script
    assert words[0] == "yolotune" and {"amp=True", "lr0=0.02", "batch=32", f"data={THERE}"} <= set(words)
    assert "batch=5" in exported(cli, {"batch": 5}, "yolo", "--machine", box)  # what the user wrote stays


@pytest.mark.parametrize("device, granted", [(3, "device=0"), ("2,3", "device=0,1")])
def test_slurms_command_stays_within_the_granted_gpus(cli, device, granted):
    assert re.findall(r"device=\S+", exported(cli, {"device": device}, "slurm")) == [granted]


def test_docker_makes_the_project_before_it_mounts_it(cli, tmp_path):
    (fake := tmp_path / "docker").write_text(f"#!/bin/sh\ntest -d '{tmp_path}/new runs'\n")
    fake.chmod(0o755)
    script = exported(cli, {"project": f"{tmp_path}/new runs"}, "docker")
    assert not (tmp_path / "new runs").exists() and os.system(f"PATH={tmp_path}:$PATH; {script}") == 0


@pytest.mark.parametrize("start", ["the current folder", "the datasets folder"])
def test_a_relative_path_in_data_yaml_leads_to_the_same_images_in_docker(cli, own_data, monkeypatch, start):
    base = Path.cwd() if start == "the current folder" else own_data.parents[1]
    monkeypatch.setattr(installed, "folders", lambda: {"datasets_dir": own_data.parents[1], "weights_dir": base})
    relative = os.path.relpath(own_data.parent, base)
    Path("data.yaml").write_text(yaml.safe_dump(yaml.safe_load(own_data.read_text()) | {"path": relative}))
    words = shlex.split(exported(cli, {"data": "data.yaml"}, "docker").replace("\\\n", ""))
    assert os.path.normpath(f"{words[words.index('-w') + 1]}/{relative}") == str(own_data.parent)
    assert f"data={Path.cwd()}/data.yaml" in words
    for path in (own_data.parent, Path.cwd() / "data.yaml"):
        assert f'--mount=type=bind,"source={path}","target={path}"' in words


def test_a_name_survives_an_ascii_locale(tmp_path):
    (tmp_path / "a.yaml").write_text("model: yolo11n.pt\ndata: d.yaml\nname: Saë\n", encoding="utf-8")
    ascii_only = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    assert "name=Saë" in run("export", "a.yaml", "--to", "yolo", cwd=tmp_path, env=ascii_only).stdout


def test_cores_alone_do_not_take_a_jobs_gpu_away(cli):
    Path("a.yaml").write_text("model: yolo11n.pt\ndata: d.yaml\ndevice: 0\n")
    printed = cli("export", "a.yaml", "--to", "slurm", "--cpus", 16)
    assert "--gres" in printed.out or (printed.code == 2 and "--gpu" in printed.err)


def test_what_the_user_wrote_stays_with_a_warning_if_it_does_not_fit(cli):
    there = ("--gpu", "T4", "--cpus", 4, "--ram", "32G")
    assert {"batch=-1", "workers=16"} <= set(exported(cli, {"batch": -1, "workers": 16}, "yolo", *there).split())
    script = exported(cli, {"model": "yolo11x.pt", "imgsz": 1280, "batch": 64}, "slurm", *there)
    assert "batch=64" in script and "does not fit" in script and "dataset is not here" in script
    assert cli("export", "own.yaml", "--to", "yolo", *there, "--data-there", THERE, "data=/typo.yaml").code == 2


@pytest.mark.parametrize("word, limited", [("imgsz=1280", False), ("data=/big/data.yaml", False), ("lr0=0.1", True)])
def test_a_job_of_another_size_does_not_get_the_measured_limits(cli, word, limited):
    Outputs.beside(Path("a.yaml")).write(swept(healthy(), stock_only=True))
    script = exported(cli, "a.yaml", "slurm", word)
    assert ("--mem=" in script) == ("--time=" in script) == ("no limits" not in script) == limited


@pytest.mark.parametrize(
    "there, mounted", [("/data.yaml", "/data.yaml"), ("/d/coco.v2", "/d/coco.v2"), ("~/d.yaml", None)]
)
def test_docker_mounts_the_dataset_there_and_no_more(cli, there, mounted):
    Path("a.yaml").write_text("model: yolo11n.pt\ndata: d.yaml\n")
    printed = cli("export", "a.yaml", "--to", "docker", "--data-there", there)
    assert re.findall(r'"source=([^"]*)"', printed.out)[:1] == [mounted] if mounted else printed.code == 2


@pytest.mark.parametrize("command", ["recommend", "estimate"])
def test_three_gpus_are_told_which_batch_they_can_share(cli, shapes, command):
    printed = cli(command, shapes(), "--gpu", "A100", "--gpus", 3)
    assert printed.code == 2 and "batch=48" in printed.err


def test_a_standalone_script_gets_its_gpus_and_hears_what_is_left_out(cli):
    script = exported(cli, {"device": [0, 1], "lr0": 0.1}, "yolov5")
    assert "--device 0,1" in script and "no flag here: lr0" in script

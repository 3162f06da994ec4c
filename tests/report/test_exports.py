"""An export runs the job that was measured, or says what it leaves out."""

import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from tests.support import healthy, swept
from yolotune.domain.units import GIB
from yolotune.report import verdict
from yolotune.report.files import Outputs


@pytest.fixture
def export(cli):
    def printed(form, file="a.plan.yaml", **changes):
        result = swept(healthy(**changes), stock_only=True)
        Outputs.beside(Path("a.yaml")).write(result)
        return cli("export", file, "--to", form), result

    return printed


def test_slurm_gives_a_timed_job_its_hours(export):
    script = export("slurm", job__args={"time": 8}, job__epochs=1)[0].out
    assert 8 * 60 < int(re.search(r"--time=(\d+)", script)[1]) < 11 * 60


def test_a_cuda_plan_with_only_stock_settings_is_plain_yolo(export, cli):
    printed, result = export("yolo")
    assert result.plan.settings.workers and printed.out.startswith("yolo train")
    Path("a.plan.yaml").write_text(re.sub(r"\bworkers: \d+", "workers: 99", Path("a.plan.yaml").read_text()))
    assert "this will be slower" in cli("export", "a.plan.yaml", "--to", "yolo").out


@pytest.mark.parametrize("file", ["a.yaml", "a.plan.yaml"])
def test_a_plain_yolo_line_says_that_it_drops_the_trainer(export, file):
    printed, result = export("yolo", file, job__trainer="mine:Trainer")
    said = verdict.of(result, Path("a.yaml"))
    assert [file.command for file in said.files] == ["", "yolotune train a.plan.yaml"] and "a.yaml" in said.files[
        0
    ].gain
    assert "leaves out your trainer mine:Trainer" in printed.out


@pytest.mark.parametrize(
    ("form", "task", "script"),
    [
        ("yolov5", "segment", "segment/train.py"),
        ("yolov9", "segment", "segment/train_dual.py"),
        ("yolov5", "classify", "classify/train.py"),
    ],
)
def test_the_standalone_script_is_the_tasks(export, form, task, script):
    model = {"segment": "yolo11n-seg.pt", "classify": "yolo11n-cls.pt"}[task]
    assert f"python {script} " in export(form, job__model=model, job__task=task)[0].out
    assert export(form, job__model="yolo11n-pose.pt", job__task="pose")[0].code == 2


def test_docker_gets_the_gpu_that_was_visible(export, cli, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    assert '"device=3"' in export("docker")[0].out
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert all('"device=3"' in cli("export", file, "--to", "docker").out for file in ("a.plan.yaml", "a.yaml"))


@pytest.mark.parametrize(("form", "flag"), [("docker", "--memory="), ("slurm", "--mem=")])
def test_a_memory_limit_has_room_for_the_page_cache(export, form, flag):
    printed, result = export(form, dataset__train_images=200_000)
    images = result.data.images * result.data.mean_file_bytes
    assert int(re.search(rf"{flag}(\d+)", printed.out)[1]) * GIB > result.plan.footprint.ram_bytes + images


def test_docker_keeps_the_run_and_sees_every_input(export):
    script = export("docker", job__args={"project": "/results", "pretrained": "/w/a.pt"})[0].out
    assert "source=/results" in script and "source=/w/a.pt" in script
    assert "project=/work/mine" in export("docker", job__args={"project": "mine"})[0].out


def test_comparing_different_jobs_stands_out_and_shows_model_and_size(export, cli):
    result = export("yolo")[1]
    Outputs.beside(Path("b.yaml")).write(replace(result, job=replace(result.job, model="yolo11x.pt", imgsz=320)))
    printed = cli("compare", "a.json", "b.json", "--min-ratio", "0.7")
    assert re.search(r"model +yolo11n.pt +yolo11x.pt", printed.out) and re.search(r"imgsz +640 +320", printed.out)
    assert printed.err.startswith("WARNING") and not cli("compare", "a.json", "a.json").err


@pytest.mark.skipif(sys.platform == "win32", reason="it needs bash")
def test_slurms_script_requeues_itself_when_warned_and_passes_on_the_exit_code(export, tmp_path):
    """Slurm's `scontrol` and yolotune itself are stood in for."""
    script, seen = export("slurm")[0].out, tmp_path / "seen"
    assert "--requeue" in script and "--signal=B:USR1@" in script
    training = f'echo "$@" >> {seen}; kill -USR1 $PPID; until grep -q requeue {seen}; do sleep 0.05; done; exit 7'
    for name, text in {"scontrol": f'echo "$@" >> {seen}', "yolotune": training}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "12"}
    assert subprocess.run(["bash", "-c", script], env=env, timeout=60).returncode == 7
    started, requeued = seen.read_text().splitlines()
    assert started.startswith("train ") and started.endswith(" resume=auto") and requeued == "requeue 12"

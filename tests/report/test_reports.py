"""The page, the comparison and the exports, with names that try to become code."""

import csv
import io
import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import pytest
import yaml

from benchmarks.synthetic import Synthetic
from tests.support import TINY, healthy, read_plan, swept
from yolotune.advice.doctor import examine
from yolotune.dataset.demo import generate
from yolotune.domain import records
from yolotune.domain.options import Options
from yolotune.domain.result import Result
from yolotune.domain.trial import Check, Telemetry, Usage
from yolotune.domain.units import MIB
from yolotune.report import charts
from yolotune.report.files import Outputs
from yolotune.store.results import read_result
from yolotune.tuning.search.stages import Search

NASTY = "=<script>a</script> \"b\" 'c' $(touch pwned) `d` [e], | #f\nnext: 1"


@pytest.fixture(scope="module")
def result():
    context = healthy(
        machine__cpu__name=NASTY,
        machine__shm__free_bytes=150 * MIB,
        job__model=f"/m/{NASTY}.pt",
        job__data=f"/data/{NASTY}.yaml",
        job__args={"name": NASTY},
        dataset__train=(NASTY,),
        dataset__long_side=4000,
        dataset__mean_pixels=12e6,
        dataset__decode_seconds=0.1,
    )
    outcome = Search(context, Options(), Synthetic(1, context=context).measure).run()
    trials = tuple(
        replace(t, telemetry=Telemetry(40, watts=250, celsius=70), message="" if t.ok else NASTY)
        for t in outcome.trials
    )
    return Result(
        **vars(context),
        trials=trials,
        baseline=outcome.baseline,
        config=outcome.config,
        plan=replace(outcome.plan, accelerations=(Usage("graph", 9, check=Check("graph", "close", 1e-7, 1e-5)),)),
        findings=examine(context),
    )


@pytest.fixture
def saved(result, cli):
    (outputs := Outputs.beside(Path("a.yaml"))).write(result)
    return outputs


def test_the_files_read_back_whole(result, saved):
    assert read_result(saved.json) == result
    assert yaml.safe_load(saved.config.read_text())["name"] == NASTY and "next" not in yaml.safe_load(
        saved.plan.read_text()
    )
    assert read_plan(saved.plan).settings == result.plan.settings and read_plan(saved.config).measured.cpu == NASTY


def test_the_page_has_no_script_and_fetches_nothing(saved, cli):
    class Page(HTMLParser):
        tags, text = [], ""

        def handle_starttag(self, tag, attributes):
            self.tags += [tag, *(name for name, _ in attributes)]

        def handle_data(self, data):
            self.text += data

    assert (
        cli("report", saved.json, "--out", "b.html").code == 0 and Path("b.html").read_text() == saved.html.read_text()
    )
    (page := Page()).feed(saved.html.read_text())
    assert not {"script", "src", "href", "link"} & set(page.tags) and "pre" in page.tags and NASTY in page.text


@pytest.mark.parametrize("width", [1280, 360])
def test_the_page_in_a_real_browser(result, saved, width):
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("Chromium is not installed")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page(viewport={"width": width, "height": 800})
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(url := saved.html.absolute().as_uri())
        assert requests == [url] and page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.locator("h1").bounding_box()["y"] < 400
        page.locator("#verdict pre").last.click()
        assert page.evaluate("getSelection().toString()").strip() == "yolotune train a.plan.yaml"
        assert "40% busy" in page.locator("#gpu").inner_text()
        assert "graph yes close 1e-07 1e-05" in " ".join(page.locator("#checks").inner_text().split())
        assert page.locator("#trials tr.ok, #trials tr.failed").count() == len(result.trials)
        assert "shm" in page.locator("#trials tr.failed").first.inner_text()
        assert page.locator(".finding").count() == len(result.findings) > 0


def test_compare_in_every_form(result, saved, cli):
    slow = replace(
        result,
        job=replace(result.job, imgsz=320),
        plan=replace(result.plan, images_per_second=result.plan.images_per_second / 2),
    )
    Path(other := "=2+2 |x.json").write_text(records.to_json(slow))
    printed = cli("compare", saved.json, other, "--price", "2/h", "--price", "26280/buy", "--json")
    first, second = json.loads(printed.out)["results"]
    assert "differ in imgsz" in printed.err and (second["ratio"], second["celsius"]) == (0.5, 70)
    assert first["job_cost"] == pytest.approx(2 * result.plan.job_seconds / 3600)
    assert (
        first["images_per_unit_cost"]
        == pytest.approx(second["images_per_unit_cost"])
        == 1800 * first["images_per_second"]
    )
    assert first["images_per_joule"] == pytest.approx(first["images_per_second"] / 250, rel=0.2)
    assert (
        list(csv.DictReader(io.StringIO(cli("compare", saved.json, other, "--format", "csv").out)))[1]["name"]
        == "'=2+2 |x"
    )
    markdown = cli("compare", saved.json, other, "--format", "markdown").out
    assert "\\|x" in markdown and "<script>" not in markdown and "0.50×" in cli("compare", saved.json, other).out
    assert [cli("compare", saved.json, other, "--min-ratio", ratio).code for ratio in ("0.4", "0.9")] == [0, 1]
    assert cli("compare", saved.json, other, "--price", "2").code == 2


@pytest.mark.parametrize(
    "content",
    [
        "",
        "[]",
        "{",
        '{"trials": [], "schema": 1, "headroom": NaN}',
        '{"trials": [], "schema": 9}',
        '{"trials": 1, "schema": 1}',
        "[" * 100_000,
    ],
)
def test_a_bad_result_is_exit_2(cli, content):
    Path("r.json").write_text(content)
    assert cli("report", "r.json").code == cli("compare", "r.json").code == 2


def arguments_of(script):
    """What the shell hands to the script's command."""
    Path("bin").mkdir(exist_ok=True)
    for name in ("yolo", "yolotune", "docker", "python"):
        (stub := Path("bin", name)).write_text('#!/bin/sh\nprintf "%s\\0" "$@"')
        stub.chmod(0o755)
    env = os.environ | {"PATH": f"{Path('bin').absolute()}:{os.environ['PATH']}", "IMAGE": "image"}
    words = subprocess.run(["bash", "-c", script], env=env, capture_output=True, text=True, check=True).stdout.split(
        "\0"
    )
    assert not Path("pwned").exists()
    return words


def test_shell_exports_keep_names_as_text_and_state_their_limits(result, saved, cli):
    scripts = {
        form: cli("export", saved.plan, "--to", form).out for form in ("yolo", "docker", "slurm", "yolov5", "yolov9")
    }
    words = {form: arguments_of(script) for form, script in scripts.items()}
    assert "Only `yolotune train`" in scripts["yolo"] and words["slurm"][:2] == ["train", str(saved.plan.absolute())]
    assert {"--cpus=16", "--shm-size=1g", '--gpus="device=0"'} <= set(words["docker"]) and "--gres=gpu:1" in scripts[
        "slurm"
    ]
    assert words["yolov9"][:3] == ["train_dual.py", "--data", result.job.data] and "not measured" in scripts["yolov5"]
    assert "False" not in words["yolov5"] and cli("export", saved.plan, "--to", "keras").code == 2


@pytest.mark.parametrize("text", ["a[", "b,", " c", "12"])
def test_text_that_yolo_would_misread_stays_in_its_file(cli, text):
    Path("c.yaml").write_text(yaml.safe_dump({"model": "yolo11n.pt", "data": text}))
    assert arguments_of(cli("export", "c.yaml", "--to", "yolo").out) == [
        "train",
        f"cfg={Path('c.yaml').absolute()}",
        "",
    ]


@pytest.mark.trainer
@pytest.mark.parametrize(("form", "interpreter"), [("yolo", "bash"), ("python", sys.executable)])
def test_the_exported_forms_train(cli, tmp_path, form, interpreter):
    data, name = generate(tmp_path / "a b $(touch pwned)", train=8, val=2, width=64), '=x "y" z, $(touch pwned)'
    args = {
        "model": TINY,
        "data": str(data),
        "imgsz": 64,
        "epochs": 1,
        "plots": False,
        "project": str(tmp_path),
        "name": name,
    }
    Path("c.yaml").write_text(yaml.safe_dump(args))
    Path("script").write_text(cli("export", "c.yaml", "--to", form).out)
    subprocess.run(
        [interpreter, "script"],
        env=os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"},
        check=True,
    )
    assert (tmp_path / name / "weights" / "last.pt").exists() and not Path("pwned").exists()


def test_the_chart_has_a_bar_for_each_value_that_was_timed_alone(cli):
    result = swept(healthy())
    widths = {bar.name: bar.parts[0][1] for bar in charts.knob_bars(result)}
    timed = {f"{row.name} {row.value}": row.speedup for row in result.knobs if row.speedup}
    assert {name: width / widths["batch 16"] for name, width in widths.items()} == pytest.approx(timed)
    Path("copied.json").write_text(records.to_json(result))
    assert cli("report", "copied.json").code == 0
    assert 'id="gains"' in (page := Path("copied.html").read_text()) and "yolotune train" not in page

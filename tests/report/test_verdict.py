"""The last screen of a sweep, as a terminal of 80 by 24 shows it."""

import re
from dataclasses import replace
from pathlib import Path

import pyte
import pytest

from benchmarks.synthetic import Synthetic
from tests.support import healthy, swept
from yolotune import knobs
from yolotune.advice import notes
from yolotune.advice.doctor import examine
from yolotune.domain.settings import MAIN_KNOBS, Settings
from yolotune.domain.units import MIB, parse_duration
from yolotune.report import page, verdict

CONTEXTS = {
    "a GPU": healthy(),
    "a CPU": healthy(machine__gpus=(), machine__driver=None, machine__cpu__bf16=True),
    "photos in a container": healthy(
        machine__shm__free_bytes=64 * MIB,
        dataset__long_side=4000,
        dataset__mean_pixels=12e6,
        dataset__decode_seconds=0.1,
    ),
} | {f"machine {seed}": Synthetic(seed).context for seed in range(1000, 1003)}


@pytest.fixture(scope="module", params=CONTEXTS)
def result(request):
    result = swept(context := CONTEXTS[request.param])
    return replace(result, notes=tuple(notes.on_result(result)), findings=examine(context))


@pytest.fixture
def terminal(cli, monkeypatch):
    """Runs `sweep` to this result, and returns the rows that can be seen once the prompt is back."""

    def rows(result, *words):
        monkeypatch.setattr("yolotune.api.sweep.sweep", lambda *args, **options: result)
        for name, value in {"TTY_COMPATIBLE": "1", "FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": "80"}.items():
            monkeypatch.setenv(name, value)
        pyte.Stream(screen := pyte.Screen(80, 24)).feed(
            f"{cli('sweep', 'data.yaml', *words).out}$ ".replace("\n", "\r\n")
        )
        return [row.rstrip() for row in screen.display if row.strip()]

    return rows


def seconds(text):
    return parse_duration(text.replace(" ", ""), "")


def test_the_verdict_comes_first_and_names_the_four_values_and_both_files(result, terminal):
    rows = terminal(result)
    text = " ".join(rows)
    assert re.match(r"The (plan|config) (trains|looks) \d|Keep your|Your settings are not safe", rows[0]), rows
    for name in MAIN_KNOBS:
        values = [str(answer.settings.get(name)) for answer in (result.baseline, result.config, result.plan)]
        assert [name, *values] in [row.split()[:4] for row in rows]
    assert {"    yolo train cfg=yolotune.yaml", "    yolotune train yolotune.plan.yaml"} <= set(rows)
    for label, answer in (("Ultralytics", result.config), ("Plan", result.plan)):
        is_own = answer.verdict == "faster" and (label != "Plan" or answer != result.config)
        assert not is_own or f"{label}: {answer.speedup:.2f}× as fast" in text
    assert "Learning:" in text or result.plan.settings == result.baseline.settings
    assert "estimated from" not in text and "images/s" not in text and "yolotune.html" in text
    assert rows[0] in terminal(result, "--verbose")


def test_no_note_on_learning_is_dropped_to_fit_the_screen(result):
    many = tuple(f"Note {number} on what this change does to the training." for number in range(30))
    lines = verdict.on_one_screen(replace(verdict.of(result, Path("a.yaml")), learning=many), "")
    assert all(note in " ".join(text for text, _ in lines) for note in many)
    assert sum(role == "command" for _, role in lines) == 2


def test_what_only_the_config_does_to_learning_is_said_too():
    result = swept(healthy())
    config = replace(result.config, settings=result.baseline.settings.but(cache="ram"))
    plan = replace(result.plan, settings=result.baseline.settings.but(batch=64))
    assert "With the config: Mosaic" in " ".join(verdict.of(replace(result, config=config, plan=plan), None).learning)


def test_a_classification_job_hears_nothing_of_mosaic():
    context = healthy(job__task="classify", job__model="yolo11n-cls.pt", job__imgsz=224, dataset__decode_seconds=0.2)
    result = swept(context, candidates={"cache": ("ram",)})
    result = replace(result, notes=tuple(notes.on_result(result)))
    assert result.plan.settings.cache == "ram" and "mosaic" not in page.render(result).lower()


def test_each_ratio_stands_beside_the_two_times_that_it_comes_from(result, terminal):
    time, text = r"([\d.]+ (?:s|min|h))", " ".join(terminal(result))
    ratios = re.findall(rf"([\d.]+)× as fast: a projected {time} an epoch in place of {time}", text)
    assert ratios or result.plan.verdict != "faster"
    for ratio, after, before in ratios:
        assert float(ratio) == pytest.approx(seconds(before) / seconds(after), rel=0.06)


@pytest.mark.parametrize(
    "before, after, shared",
    [(1, 2, "2 processes share each batch."), (2, 1, "One process takes each batch.")],
)
def test_what_two_changes_do_to_learning_is_said_once(before, after, shared):
    effects = knobs.effects_on_learning(healthy(), Settings(batch=16, ranks=before), Settings(batch=64, ranks=after))
    assert effects == (f"BatchNorm sees {64 // after} images at a time.", "The effective batch is unchanged.", shared)

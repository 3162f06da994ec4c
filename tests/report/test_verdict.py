"""The last screen of a sweep, as a terminal of 80 by 24 shows it."""

import math
import re
from dataclasses import replace

import pyte
import pytest

from benchmarks.synthetic import Synthetic
from tests.support import healthy, swept
from yolotune import knobs
from yolotune.advice import gains, notes
from yolotune.advice.doctor import examine
from yolotune.domain.settings import Settings
from yolotune.domain.units import MIB, parse_duration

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


def test_the_verdict_comes_first_and_one_command_trains(result, terminal):
    rows = terminal(result)
    text = " ".join(rows)
    assert re.match(r"The (plan|config) (trains|looks) \d|Keep your|Your settings are not safe", rows[0]), rows
    assert rows[rows.index("Train with:") + 1].split()[:2] in (["yolotune", "train"], ["yolo", "train"])
    assert "Learning:" in text or result.plan.settings == result.baseline.settings
    assert "no gain" not in text and "images/s" not in text and "yolotune.html" in text
    assert ("Or with plain" in text) <= (result.config.speedup > 1 if result.config.speedup else False)
    assert rows[0] in terminal(result, "--verbose")


def test_each_ratio_stands_beside_the_two_times_that_it_comes_from(result, terminal):
    time, text = r"([\d.]+ (?:s|min|h))", " ".join(terminal(result))
    ratios = re.findall(rf"([\d.]+)× as fast: a projected {time} an epoch in place of {time}", text)
    ratios += [(ratio, after, before) for ratio, before, after in re.findall(rf"([\d.]+)×  {time} to {time}", text)]
    assert ratios or result.plan.verdict != "faster"
    for ratio, after, before in ratios:
        assert float(ratio) == pytest.approx(seconds(before) / seconds(after), rel=0.06)


def test_the_changes_multiply_to_the_gain(result):
    changes = gains.changes(result)
    assert math.prod(change.factor for change in changes) == pytest.approx(result.plan.speedup or 1)
    assert not changes or changes[-1].epoch_seconds == pytest.approx(result.plan.epoch_seconds)


def test_the_change_that_made_the_gain_gets_it():
    context = healthy(dataset__decode_seconds=0.5, dataset__train_images=5000, machine__cpu__usable=4)
    first, *others = gains.changes(swept(context, stock_only=True))
    assert first.words == "images cached in RAM" and first.factor > 2 * max((o.factor for o in others), default=1)


@pytest.mark.parametrize(
    "before, after, shared",
    [(1, 2, "2 processes share each batch."), (2, 1, "One process takes each batch.")],
)
def test_what_two_changes_do_to_learning_is_said_once(before, after, shared):
    effects = knobs.effects_on_learning(healthy(), Settings(batch=16, ranks=before), Settings(batch=64, ranks=after))
    assert effects == (f"BatchNorm sees {64 // after} images at a time.", "The effective batch is unchanged.", shared)

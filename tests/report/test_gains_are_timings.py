"""Every gain on screen, in the report and in the JSON is recomputed here from `trials[]` alone."""

import html
import json
import math
import re
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.synthetic import Synthetic
from tests.support import swept
from yolotune.advice import notes
from yolotune.domain import records
from yolotune.report import page, verdict

LISTS = st.sampled_from(
    [{}, {"workers": (0, 2), "batch": (16, 32), "cache": ("none", "ram")}, {"batch": (32,)}, {"amp": ("off",)}]
)


def timed(data, chosen, purpose):
    return [t for t in data["trials"] if (t["requested"], t["purpose"], t["status"]) == (chosen, purpose, "ok")]


def mean_log(trials):
    return fmean(math.log(trial["epoch_seconds"]) for trial in trials)


def screened_gain(data, chosen, against):
    return math.exp(mean_log(timed(data, against, "screen")) - mean_log(timed(data, chosen, "screen")))


def gains_of_rounds(data, answer):
    sides = (timed(data, data["baseline"]["settings"], "confirm"), timed(data, answer["settings"], "confirm"))
    logs = ([mean_log([t for t in side if t["round"] == number]) for side in sides] for number in answer["rounds"])
    return [before - after for before, after in logs]


def checked_gains(data):
    """Check the JSON's gains, and return them."""
    gains = []
    for row in data["knobs"]:
        assert (row["speedup"] is not None) == (row["basis"] == "measured") and (row["speedup"] or row["reason"])
        if row["speedup"]:
            gains.append(
                (row["speedup"], screened_gain(data, row["against"] | {row["name"]: row["value"]}, row["against"]))
            )
    for answer in filter(None, (data["config"], data["plan"])):
        gains += [(c["speedup"], screened_gain(data, c["settings"], c["against"])) for c in answer["changes"]]
        if answer["rounds"]:
            gains.append((answer["speedup"], math.exp(fmean(gains_of_rounds(data, answer)))))
            assert math.prod(answer["interval"]) == pytest.approx(answer["speedup"] ** 2)
        elif answer["speedup"]:
            gains.append((answer["speedup"], screened_gain(data, answer["settings"], data["baseline"]["settings"])))
    for shown, recomputed in gains:
        assert shown == pytest.approx(recomputed)
    return [recomputed for _, recomputed in gains]


def gains_in_notes(data):
    """Several GPUs against one, and a batch that is too large to choose: each by its fastest trial."""
    trials = [t for t in data["trials"] if t["status"] == "ok" and t["purpose"] != "soak"]

    def fastest(name, value):
        return max(t["images_per_second"] for t in trials if t["requested"][name] == value)

    ranks, batches = ({t["requested"][name] for t in trials} for name in ("ranks", "batch"))
    of_gpus = [fastest("ranks", max(ranks)) / fastest("ranks", 1)] if 1 in ranks else []
    return [*of_gpus, fastest("batch", max(batches)) / data["plan"]["images_per_second"]]


@settings(max_examples=25)
@given(st.integers(0, 10_000), st.sampled_from([60, 150, 300]), LISTS)
def test_every_gain_that_is_shown_comes_from_the_trials(seed, budget, lists):
    machine = Synthetic(seed)
    if not (result := swept(machine.context, machine.measure, budget=budget, candidates=lists)).plan:
        return
    result = replace(result, notes=tuple(notes.on_result(result)))
    data = json.loads(records.to_json(result))
    intervals = [end for name in ("config", "plan") for end in data[name]["interval"] or ()]
    known = {f"{gain:.2f}" for gain in (*checked_gains(data), *gains_in_notes(data), *intervals)}
    screen = " ".join(text for text, _ in verdict.on_one_screen(verdict.of(result, Path("a.yaml")), ""))
    for text in (screen, html.unescape(page.render(result))):
        assert set(re.findall(r"(?<!an estimated )(?<![\d.])(\d+\.\d\d)×", text)) <= known
    assert not data["plan"]["rounds"] or f"{result.plan.speedup:.2f}×" in screen

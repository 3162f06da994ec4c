"""No value in a file that we read ends in a traceback."""

import copy
import json
from pathlib import Path

import pytest
import yaml

from tests.support import ROOT, read_plan
from yolotune.domain.errors import InputError
from yolotune.report import compare, export, page
from yolotune.store.results import read_result

STORED = ROOT / "tests" / "data" / "format-1"


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("pin: false", "pin: !!bool maybe"),
        ("pin: false", "pin: !!timestamp soon"),
        ("job_seconds: 9543", "job_seconds: .inf"),
        ("job_seconds: 9543", "job_seconds: .nan"),
        ("  epochs: 100", "  time: .inf"),
    ],
)
def test_a_bad_value_in_a_plan_is_exit_2(cli, old, new):
    Path("p.yaml").write_text((STORED / "yolotune.plan.yaml").read_text().replace(old, new))
    assert cli("export", "p.yaml", "--to", "slurm").code == 2


def test_a_null_rate_in_a_result_is_exit_2(cli):
    result = json.loads((STORED / "yolotune.json").read_text())
    result["trials"][0]["images_per_second"] = None
    Path("r.json").write_text(json.dumps(result))
    printed = cli("report", "r.json")
    assert printed.code == 2 and "trials.0.images_per_second" in printed.err


def spoilt(data, values):
    """The data with each value in turn replaced. Of a list, only the first item is."""

    def places(node):
        for key in node if isinstance(node, dict) else range(len(node[:1])) if isinstance(node, list) else ():
            yield (key,)
            yield from ((key, *inner) for inner in places(node[key]))

    for *parents, last in places(data):
        for value in values:
            node = changed = copy.deepcopy(data)
            for key in parents:
                node = node[key]
            node[last] = value
            yield f"{[*parents, last]} = {value}", changed


def crashes(cases, use):
    found = []
    for name, data in cases:
        try:
            use(data)
        except InputError:
            pass
        except Exception as error:
            found.append(f"{name}: {error!r}")
    return found


def test_every_value_of_a_result(tmp_path):
    def use(data):
        (file := tmp_path / "r.json").write_text(json.dumps(data).replace('"huge"', "1e999"))
        page.render(result := read_result(file))
        compare.grid(compare.rows([("a", result), ("b", result)], [1.0, 2.0]))

    assert crashes(spoilt(json.loads((STORED / "yolotune.json").read_text()), [None, 0, -1, "huge"]), use) == []


def test_every_value_of_a_plan(tmp_path):
    def use(data):
        (file := tmp_path / "p.yaml").write_text(yaml.safe_dump(data))
        for form in export.FORMS:
            export.FORMS[form](export.Export(read_plan(file), file))

    plan = yaml.safe_load((STORED / "yolotune.plan.yaml").read_text())
    assert crashes(spoilt(plan, [None, 0, -1, 1e308, float("inf"), "", [1]]), use) == []

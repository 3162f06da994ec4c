"""Programs written against an earlier release keep working. Never edit a stored description: add one for a release."""

import copy
import json

import pytest

from tests.interface import interface
from tests.support import ROOT

STORED = ROOT / "tests" / "data" / "released"


def broken(old, new, place=""):
    """What a caller of `old` would miss. A parameter may be added only behind the others, and with a default."""
    if isinstance(old, dict):
        for name, inner in old.items():
            yield from broken(inner, new[name], f"{place} {name}") if name in new else [f"{place} {name}"]
        return
    by_position = [[each for each in side if each[1] == "POSITIONAL_OR_KEYWORD"] for side in (old, new)]
    names = [each[0] for each in old]
    required = [each for each in new if each[0] not in names and each[2] is None and not each[1].startswith("VAR")]
    if (
        any(each not in new for each in old)
        or by_position[1][: len(by_position[0])] != by_position[0]
        or (old and required)
    ):
        yield place


def keys(data):
    """Every path of keys in some JSON."""
    inner = (
        data.items() if isinstance(data, dict) else (("[]", item) for item in data) if isinstance(data, list) else ()
    )
    return {(key, *rest) for key, value in inner for rest in {(), *keys(value)}}


@pytest.mark.parametrize("release", ["c685a98", "a8891f4"])
def test_functions_objects_and_flags(release):
    old, new = json.loads((STORED / f"{release}.json").read_text()), interface()
    assert list(broken(old, new)) == []
    spoilt = copy.deepcopy(new)
    del spoilt["commands"]["sweep"]["--fresh"], spoilt["classes"]["Dataset"]["fill"]
    spoilt["functions"]["apply"].reverse()
    assert len(list(broken(old, spoilt))) == 3


@pytest.mark.parametrize("command", ["stage", "compare", "doctor"])
def test_json_keys_of_the_commands_that_return_no_record(cli, large, tmp_path, command):
    result = ROOT / "tests" / "data" / "format-1" / "yolotune.json"
    words = {
        "stage": [large, "--imgsz", 64, "--out", tmp_path / "o"],
        "compare": [result, result],
        "doctor": ["use_dali=1"],
    }
    old = json.loads((STORED / "keys.json").read_text())[command]
    assert set(old) <= {".".join(path) for path in keys(json.loads(cli(command, *words[command], "--json").out))}

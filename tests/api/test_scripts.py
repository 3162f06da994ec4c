"""Scripts as people write them train under `yolotune run` as they do under Python."""

import pytest

from tests import forked
from tests.users import SCRIPTS, home, plan_with, weights

pytestmark = pytest.mark.trainer
WORDS = {"with_options.py": ("--epochs", "2", "--budget", "0.02")}
CODES = {"with_options.py": 7}


def consent():
    """As if each script's trainer had declared that its code works in any process."""
    from yolotune.training.usercode import processes

    processes._users_code = lambda model, trainer: {}


@pytest.mark.parametrize("script", sorted(file.name for file in SCRIPTS.glob("*.py")))
def test_a_script_does_what_it_does_under_python(script, tmp_path):
    plain, ours, spawned = (home(tmp_path / name, script) for name in ("plain", "ours", "spawned"))
    words, code = (script, *WORDS.get(script, ())), CODES.get(script, 0)
    forked.python(plain, *words, code=code)
    (empty := tmp_path / "empty.yaml").touch()
    assert forked.yolotune(ours, "run", "--plan", empty, *words, code=code).said[0] == "Nothing is changed."
    assert weights(ours) == weights(plain) != {}

    plan = plan_with(spawned, workers=1, val_workers=0, accelerations=["image_cache", "checkpoint"])
    ended = forked.yolotune(
        spawned, "run", "--plan", plan, *words, code=code, env={"YOLOTUNE_START_METHOD": "spawn"}, first=consent
    )
    assert "Using 1 dataloader workers" in ended.output
    assert "checkpoint ran for" in ended.said[-1]
    assert weights(spawned).keys() == weights(plain).keys()
    assert len({(folder / "said.txt").read_text() for folder in (plain, ours, spawned)}) == 1

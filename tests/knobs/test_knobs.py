"""Each knob is declared once, and read back from the running process."""

import ast
import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from benchmarks.synthetic import Synthetic
from tests.support import ROOT, healthy, quick_sweep, run
from yolotune import knobs
from yolotune.domain import records
from yolotune.domain.options import Options
from yolotune.domain.settings import CORE, Settings
from yolotune.domain.trial import Trial, Usage
from yolotune.tuning.search.ledger import Ledger

SOURCE = ROOT / "src" / "yolotune"
# For each knob, a value that a CPU can apply. `tests/training/test_gpu.py` has the values that only CUDA can.
VALUES = {
    "workers": 1, "batch": 4, "cache": "ram", "amp": "bf16", "ranks": 2, "device": "cpu", "threads": 3,
    "channels_last": True, "allocator": "glibc", "pin": True, "staged": True, "prefetch": 1, "val_workers": 1,
    "val_batch": 2, "compile": True, "cudnn_benchmark": True, "tf32": True, "deterministic": False,
    "accelerations": ("Harmless",), "val_every": 3,
}  # fmt: skip


@pytest.fixture(scope="module")
def read_back(tmp_path_factory):
    """What each knob reads as, with its code and without. One process forks for each, so that none leaves a trace."""
    folder = tmp_path_factory.mktemp("knobs")
    command = [sys.executable, "-m", "tests.read_back", json.dumps(VALUES)]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr[-3000:]
    return {file.stem: json.loads(file.read_text()) for file in folder.glob("*.json")}


@pytest.mark.trainer
@pytest.mark.parametrize("name", [name for name in knobs.BY_NAME if name != "device"])
def test_a_knob_reads_back_only_while_the_code_that_applies_it_is_there(read_back, name):
    if name == "pin" and len(os.sched_getaffinity(0)) < 2:
        pytest.skip("one core is all cores")
    assert read_back["whole"][name] == records.plain(VALUES[name]) != read_back["removed"].get(name)


@pytest.mark.trainer
def test_the_device_is_read_from_the_weights(read_back):
    assert (read_back["whole"]["device"], read_back["removed"]["device"]) == ("cpu", "cpu")  # the second asked for mps


def test_no_other_file_names_a_knob():
    """But for the cost model's variables and the command line's options."""
    own = ("knobs/", "training/appliers/", "training/accelerations/", "domain/settings.py")
    names, found = knobs.BY_NAME.keys() - {*CORE, "device", "accelerations", "val_every"}, []
    for file in (file for file in SOURCE.rglob("*.py") if not file.relative_to(SOURCE).as_posix().startswith(own)):
        for node in ast.walk(ast.parse(file.read_text())):
            named = getattr(node, "attr", None) or (isinstance(node, ast.keyword) and node.arg)
            if named in names and not ast.unparse(node).startswith(("re.", "rules.", "trainer.args.")):
                found.append(f"{file.name}:{node.lineno}")
    assert found == []


def test_the_bundle_is_tried_again_without_one_that_fell_back():
    context = healthy(machine__gpus=(), job__imgsz=160)
    machine = Synthetic(1, context=context)

    def measure(request):
        if "b" not in request.settings.accelerations:
            return machine.measure(request)
        usage = (Usage("a", 5), Usage("b", 0, 5, "it raised"))
        return Trial(request.settings, "altered", 1, effective=Settings(accelerations=("a",)), accelerations=usage)

    (ledger := Ledger(context, Options(), measure)).run(Settings(accelerations=("a", "b")))
    assert [trial.requested.accelerations for trial in ledger.timings] == [("a",)]


def test_accelerations_can_be_refused_or_listed(cli, shapes, tmp_path):
    context, cpu = healthy(machine__gpus=(), machine__cpu__bf16=True), Settings()
    for allowed, expected in ((None, [2, 2]), ((), [1, 1]), (("bf16",), [2, 1])):
        options = Options(accelerations=allowed)
        assert [len(knobs.BY_NAME[name].values(context, cpu, options)) for name in ("amp", "channels_last")] == expected
    printed = cli("sweep", shapes(), "--accelerations", "bf61")
    assert printed.code == 2 and "Did you mean bf16" in printed.err


def test_a_later_knob_is_a_setting_like_any_other():
    settings = Settings(batch=8).but(later=3)
    assert records.plain(settings)["later"] == 3 and records.load(Settings, records.plain(settings)) == settings
    assert Settings(batch=8).differences(settings) == {"later": None} and settings.but(later=None) == Settings(batch=8)
    assert replace(settings, batch=4).get("later") == 3 and str(settings).endswith("later=3")


# A trainer that dawdles unless it is told not to, and a knob and an acceleration that each tell it.
SLOW = """
import os, time
from ultralytics.models.yolo.detect import DetectionTrainer

class Slow(DetectionTrainer):
    def preprocess_batch(self, batch):
        time.sleep(0.15 * ("HASTE" not in os.environ) + 0.15 * (not getattr(self, "hurried", False)))
        return super().preprocess_batch(batch)
"""
NEW_FILES = {
    "knobs/haste.py": """
from yolotune.knobs.declaration import Cost, Knob

HASTE = Knob("haste", "device", "process", "yolotune.training.appliers.haste:Haste", lambda c, s, o: [None, 7],
             level="nothing", least=1, cost=Cost(device=lambda c, s: 2 if s.get("haste") else 1),
             learning=lambda c, s: "Haste changes nothing.")
""",
    "training/appliers/haste.py": """
import os
from yolotune.training.appliers import Applier

class Haste(Applier):
    def change_process(self, undo):
        os.environ["HASTE"] = str(self.settings.get("haste"))
        undo.callback(os.environ.pop, "HASTE")
        with open(os.environ["TEST_LOG"], "a") as file:
            print("haste", file=file)

    def read_back(self, trainer):
        return int(os.environ["HASTE"])
""",
    "knobs/hurry.py": """
from yolotune.knobs.declaration import Acceleration, Cost

HURRY = Acceleration("hurry", "yolotune.training.accelerations.hurry:Hurry", cost=Cost(device=lambda c, s: 2))
""",
    "training/accelerations/hurry.py": """
from yolotune.training.accelerations import Accelerator

class Hurry(Accelerator):
    def install(self):
        self.trainer.hurried = True

    def undo(self):
        self.trainer.hurried = False
""",
}


@pytest.mark.trainer
@pytest.mark.thorough
def test_one_declaration_and_one_module_add_a_knob_or_an_acceleration(own_data, tmp_path, witness_file):
    package = shutil.copytree(SOURCE, tmp_path / "src" / "yolotune")
    for name, text in NEW_FILES.items():
        (package / name).write_text(text)
    (tmp_path / "slow.py").write_text(SLOW)
    fixed = {"threads": [None], "allocator": "default", "batch": 16, "cache": "none", "ranks": 1, "val_batch": [None]}
    preset = {
        "budget": "10m",
        "window": "0.1s",
        "patience": 0.1,
        "max_pairs": 0,
        "workers": 0,
        "accelerations": "hurry",
    }
    (tmp_path / "preset.yaml").write_text(yaml.safe_dump(preset | fixed))
    env = {"PYTHONPATH": f"{package.parent}{os.pathsep}{os.environ['PYTHONPATH']}", "TEST_LOG": str(witness_file)}

    def yolotune(*words):
        return run(*words, cwd=tmp_path, env=env)

    swept = yolotune(*quick_sweep(own_data, "--trainer", "slow:Slow", "--preset", "preset.yaml", "--verbose"))
    plan = SimpleNamespace(**json.loads(swept.stdout)["plan"])
    saved = yaml.safe_load((tmp_path / "yolotune.plan.yaml").read_text())["settings"]
    assert saved == plan.settings and (saved["haste"], saved["accelerations"]) == (7, ["hurry"])
    assert plan.accelerations[0]["ran"] > 0 and plan.accelerations[0]["check"]["status"] == "equal"
    assert "haste" not in (tmp_path / "yolotune.yaml").read_text()
    yolotune("report", "yolotune.json", "--out", "again.html")
    for report in (swept.stderr, Path(tmp_path / "again.html").read_text()):
        assert all(
            words in report for words in ("accelerations=hurry haste=7", "Haste changes nothing", "hurry ran for")
        )
    assert "accelerations=hurry haste=7" in yolotune("export", "yolotune.plan.yaml", "--to", "yolo").stdout
    witness_file.unlink()
    checks = json.loads(yolotune("verify", "yolotune.plan.yaml", "--json").stdout)["checks"]
    assert {check["status"] for check in checks} == {"equal"} and checks[-1]["name"] == "hurry"
    assert witness_file.read_text() == "haste\n"  # on the plan's side alone

import contextlib
import sys

import pytest
import yaml

from benchmarks import real
from benchmarks.prediction import RunInTurns
from tests.support import TINY
from yolotune.inputs.arguments import build_job


@pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks run on Linux")
def test_a_prediction_is_held_against_a_real_run_as_long_as_the_swept_job(own_data, tmp_path):
    job = build_job(own_data, {"model": TINY, "imgsz": 64, "epochs": 900, "device": "cpu"})
    with contextlib.closing(RunInTurns(real.plain(job), tmp_path, "plain")) as run:
        while not run.epoch_ends:
            run.run(0.5)
    trained = yaml.safe_load((real.run_folder(tmp_path, "plain") / "args.yaml").read_text())
    assert trained["epochs"] == job.epochs

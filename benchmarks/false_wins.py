"""How often a gain is declared where there is none: in simulation, and for one real setting against itself."""

import argparse
import tempfile
from pathlib import Path

from benchmarks.synthetic import Flat
from benchmarks.turns import in_order
from yolotune.api.start.trials import set_up_trials
from yolotune.dataset.demo import generate
from yolotune.domain.options import Options
from yolotune.domain.trial import Request
from yolotune.inputs.arguments import build_job
from yolotune.report.progress import Progress
from yolotune.tuning.search.confirm import judge
from yolotune.tuning.search.space import baseline_settings
from yolotune.tuning.search.stages import Search


def declares_a_win(seed):
    machine = Flat(seed)
    outcome = Search(machine.context, Options(), machine.measure).run()
    return any(answer and answer.verdict == "faster" for answer in (outcome.config, outcome.plan))


def against_itself(count):
    with tempfile.TemporaryDirectory() as folder:
        job = build_job(generate(Path(folder)), {"model": "yolo11n.yaml", "imgsz": 96, "device": "cpu"})
        with set_up_trials(job, Options(), Progress()) as setup:
            request = Request(baseline_settings(setup.context), True, "confirm", window_seconds=1.2)
            for _ in range(count):
                pairs = [tuple(in_order([setup.supervisor.measure(request) for _ in range(2)], n)) for n in range(3)]
                print("real, one setting against itself:", judge([[pair] for pair in pairs], job.epochs), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sweeps", type=int, default=400)
    parser.add_argument("--real", type=int, default=4, help="comparisons of three real pairs each")
    given = parser.parse_args()
    print(f"simulated: a win in {sum(map(declares_a_win, range(given.sweeps)))} of {given.sweeps} sweeps", flush=True)
    if given.real:
        against_itself(given.real)

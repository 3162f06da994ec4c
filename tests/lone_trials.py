"""`python -m tests.lone_trials DATA workers=2,batch=8 ...` prints how each stress test ends under our limits."""

import sys

from tests.support import TINY
from yolotune.api.start.trials import set_up_trials
from yolotune.domain.options import Options
from yolotune.domain.settings import Settings
from yolotune.domain.trial import Request
from yolotune.inputs.arguments import build_job, parse_pairs
from yolotune.report.progress import Progress

if __name__ == "__main__":
    with set_up_trials(
        build_job(sys.argv[1], {"model": TINY, "imgsz": 128, "device": "cpu"}), Options(), Progress()
    ) as setup:
        for words in sys.argv[2:]:
            print(
                setup.supervisor.measure(
                    Request(Settings(**parse_pairs(words.split(","))), False, "soak", 0, 1.0)
                ).status
            )

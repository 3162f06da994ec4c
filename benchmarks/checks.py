"""How near sound accelerations come to their tolerances, over models, sizes and seeds. None should pass 1.

Each is checked as in a real run, before it and on its first steps.
"""

import contextlib
import itertools
import os
import shutil
from collections import defaultdict

from benchmarks import jobs, real
from benchmarks.operators import ALL
from yolotune.probe import probe_machine

CASES = [
    ("yolo11n.yaml", 64),
    ("yolo11n.yaml", 320),
    ("yolo11n.yaml", 640),
    ("yolo26n.yaml", 160),
    ("yolov8n.yaml", 256),
]
STEPS = {False: 4, True: 16}  # fp16 skips its first ones


class Checked(BaseException):
    pass


def main():
    parser = jobs.parser(__doc__)
    parser.add_argument("--seeds", type=int, default=6)
    parser.add_argument("--weights", nargs="*", default=[], help="trained models, which are checked at 320 px")
    parser.add_argument("--device", default="cpu")
    given = parser.parse_args()
    os.environ.update(real.environment(given.work), YOLO_VERBOSE="false")

    from ultralytics import YOLO

    from yolotune.domain.settings import Settings
    from yolotune.training.accelerations.checks.audit import severity
    from yolotune.training.apply import Applied
    from yolotune.training.compat import models

    on_a_gpu = given.device != "cpu"
    precisions = ["off", *["fp16"] * on_a_gpu, *["bf16"] * bool(on_a_gpu or probe_machine().cpu.bf16)]
    data = shutil.copytree(given.coco, given.work / "checks", dirs_exist_ok=True) / "data.yaml"
    shares = defaultdict(list)

    def end(trainer):
        if trainer.ema.updates == STEPS[trainer.amp]:
            raise Checked

    for (name, imgsz), amp in itertools.product([*CASES, *((weights, 320) for weights in given.weights)], precisions):
        shares.clear()
        for seed in range(given.seeds):
            model = YOLO(name)
            model.add_callback("on_train_batch_end", end)
            settings = Settings(batch=4, amp=amp, device=given.device, channels_last=True, accelerations=ALL)
            applied = Applied(settings, check=True, say=lambda line: None)
            job = {
                "imgsz": imgsz,
                "batch": 4,
                "seed": seed,
                "device": given.device,
                "amp": amp == "fp16",
                "plots": False,
            }
            with contextlib.suppress(Checked), applied.process():
                model.train(applied.trainer(models.stock_trainer(model)), data=data, project=data.parent, **job)
            for use in applied.guard.usage():
                shares[use.name].append(severity(use.check))
        print(
            name,
            imgsz,
            amp,
            *(f"| {kind}: {min(each):.2g} to {max(each):.2g}" for kind, each in shares.items()),
            flush=True,
        )


if __name__ == "__main__":
    main()

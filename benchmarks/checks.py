"""How near sound accelerations come to their tolerances, over models, sizes and seeds. None should pass 1."""

import os
import shutil
from collections import defaultdict

from benchmarks import jobs, real
from yolotune.probe import probe_machine

CASES = [
    ("yolo11n.yaml", 64),
    ("yolo11n.yaml", 320),
    ("yolo11n.yaml", 640),
    ("yolo26n.yaml", 160),
    ("yolov8n.yaml", 256),
]


class Checked(BaseException):
    pass


def main():
    parser = jobs.parser(__doc__)
    parser.add_argument("--seeds", type=int, default=6)
    parser.add_argument("--weights", nargs="*", default=[], help="trained models, which are checked at 320 px")
    given = parser.parse_args()
    os.environ.update(real.environment(given.work), YOLO_VERBOSE="false")

    from ultralytics import YOLO

    from tests.planted import ScaledGradient
    from yolotune.domain.settings import Settings
    from yolotune.training import compare
    from yolotune.training.accelerations import bf16, channels_last, check, graph, loss, optimizer
    from yolotune.training.apply import Applied
    from yolotune.training.compat import models

    kinds = {"bf16": bf16.Bf16, "channels_last": channels_last.ChannelsLast, "gradient × 1.01": ScaledGradient}
    kinds |= {"loss": loss.Loss, "optimizer": optimizer.Optimizer, "graph": graph.Graph}
    if not probe_machine().cpu.bf16:
        del kinds["bf16"]
    data = shutil.copytree(given.coco, given.work / "checks", dirs_exist_ok=True) / "data.yaml"
    shares = defaultdict(list)

    def rehearse(trainer):
        for each in check.rehearse(trainer, kinds):
            shares[each.name].append(compare.severity(each))
        raise Checked

    for name, imgsz in [*CASES, *((weights, 320) for weights in given.weights)]:
        shares.clear()
        for seed in range(given.seeds):
            model = YOLO(name)
            model.add_callback("on_train_start", rehearse)
            trainer = Applied(Settings()).trainer(models.stock_trainer(model))
            try:
                model.train(trainer, data=data, imgsz=imgsz, seed=seed, device="cpu", plots=False, project=data.parent)
            except Checked:
                continue
        print(
            name, imgsz, *(f"| {kind}: {min(each):.2g} to {max(each):.2g}" for kind, each in shares.items()), flush=True
        )


if __name__ == "__main__":
    main()

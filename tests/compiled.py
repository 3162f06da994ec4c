"""Imports what the tests and their processes import, so that Python has its bytecode."""

import importlib
import os
import pkgutil
import tempfile
from pathlib import Path

from benchmarks.real import environment

LIBRARIES = (
    "pytest", "xdist.plugin", "hypothesis.strategies", "hypothesis.stateful", "pydantic.type_adapter", "jinja2",
    "typer.rich_utils", "cloudpickle", "torchvision", "torch._dynamo", "torch._inductor.config", "polars", "nbclient",
    "torch.distributed.run", "matplotlib.pyplot", "ipykernel.kernelapp", "playwright.sync_api",
)  # fmt: skip

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(environment(Path(folder)), YOLO_VERBOSE="false")
        for name in LIBRARIES:
            importlib.import_module(name)
        import yolotune

        for module in pkgutil.walk_packages(yolotune.__path__, "yolotune."):
            if module.name != "yolotune.__main__":
                importlib.import_module(module.name)

        from tests.support import TINY
        from yolotune.dataset.demo import generate

        data = generate(Path(folder, "data"), train=4, val=2, width=64)  # training imports more as it goes
        model = importlib.import_module("ultralytics").YOLO(TINY)
        model.train(data=str(data), imgsz=64, epochs=1, device="cpu", project=folder)

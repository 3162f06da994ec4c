"""A notebook, through a real kernel."""

import html

import nbformat
import pytest
from nbclient import NotebookClient

from tests.support import QUICK
from tests.users import HALVE, home

CELLS = (
    f"import os, torch, yolotune\nfrom ultralytics import YOLO\nfrom ultralytics.nn import tasks{HALVE}\n"
    "tasks.Halve = Halve\nmodel = YOLO('halved.yaml')",
    f"result = yolotune.sweep('data/data.yaml', model=model, imgsz=64, epochs=1, preset={QUICK!r}, batch=8)\nresult",
    "yolotune.recommend('data/data.yaml', model=model)",
    "yolotune.apply(result, model)\njob = dict(plots=False, project=os.path.abspath('runs'))\n"
    "model.train(**job)\nmodel.trainer.batch_size",
    "yolotune.enable(result)\nother = YOLO('tiny.yaml')\n"
    "other.train(data='data/data.yaml', imgsz=64, epochs=1, **job)\nother.trainer.batch_size",
)


@pytest.mark.trainer
def test_a_notebook_shows_progress_and_the_report_and_passes_objects(tmp_path):
    book, updates = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in CELLS]), []

    class Client(NotebookClient):
        def process_message(self, message, *rest):
            if message["msg_type"] == "update_display_data":
                updates.append(message["content"]["data"]["text/plain"])
            return super().process_message(message, *rest)

    Client(book, timeout=600, kernel_name="python3").execute(cwd=str(home(tmp_path / "user")))
    swept, advised, applied, enabled = (cell.outputs[-1]["data"] for cell in book.cells[1:])
    assert any(text.startswith("Trial 1") for text in updates) and any("Best so far" in text for text in updates)
    assert "batch=8" in swept["text/plain"] and len(swept["text/plain"]) < 300 > len(advised["text/plain"])
    assert swept["text/html"].startswith("<iframe sandbox") and "yolotune.train(result)" in html.unescape(
        swept["text/html"]
    )
    assert applied["text/plain"] == enabled["text/plain"] == "8"

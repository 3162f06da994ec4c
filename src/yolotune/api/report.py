"""`yolotune report`: writes the HTML page for a sweep's saved result."""

from pathlib import Path

from yolotune.report.files import Outputs
from yolotune.report.page import render
from yolotune.store.results import read_result
from yolotune.store.writing import check_writable, write_atomically


def report(result: Path, out: Path | None, force: bool) -> Path:
    """Write the page and return its path."""
    configs = map(result.with_suffix, (".yaml", ".yml"))
    config = next((each for each in configs if all(map(Path.exists, Outputs.beside(each).paths[:2]))), None)
    page, out = render(read_result(result), config), out or result.with_suffix(".html")
    check_writable(out, force, (".html", ".htm"))
    write_atomically(out, page)
    return out

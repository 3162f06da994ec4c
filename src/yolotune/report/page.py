"""A sweep's result as one HTML page, with no scripts and nothing to fetch."""

from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from yolotune.domain.result import Result
from yolotune.domain.units import duration
from yolotune.report import charts, verdict, words


def render(result: Result, config: Path | None = None) -> str:
    """`config` is where the sweep wrote its files."""
    templates = Environment(
        loader=FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    values = {"result": result, "verdict": verdict.of(result, config)}
    return templates.get_template("page.html").render(values, words=words, charts=charts, duration=duration)
